"""The cases for routes, parameters, lengths, load and upkeep, on a server that is wrong in one way at a time."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from specparity.engine.errors import InputError
from specparity.harness import Query, Upkeep, Wait
from specparity.harness.clients.boundaries import model_boundaries
from specparity.harness.clients.queries import Choice
from specparity.harness.judging.answers import Tie, near_tie

SUITES = ("test_routes.py", "test_parameters.py", "test_lengths.py", "test_load.py", "test_upkeep.py")
SERVER = (sys.executable, str(Path(__file__).with_name("wrong_server.py")), "{port}")
TOKEN, TEXT = "a greedy token is not the reference's", "changed with speculation"


@pytest.fixture
def judge(project):
    def run(wrong, *args, head=""):
        sides = {"baseline": ["0", "no"], "candidate": ["4", wrong]}
        tables = (f"[{side}]\ncommand = {json.dumps([*SERVER, *words])}" for side, words in sides.items())
        (project.root / "pair.toml").write_text("\n".join(['engine = "llamacpp"', head, *tables]))
        return project.cli("run", "--config=pair.toml", "--report=out", *args)

    return run


def test_the_right_server_passes_at_full_reach(judge, project):
    result = judge("no", *SUITES)
    assert result.status == 0
    unjudged = {name.partition("[")[0] for name, verdict in project.verdicts().items() if verdict != "passed"}
    assert unjudged == {"test_parameter", "test_structured_output", "test_upkeep_changes_nothing"}
    assert "reach: prompts of 4,096 tokens, outputs of 512, 48 requests at once" in result.out
    assert "parameters that no case covers: novelty\n" in result.out and "speed-up with 16 requests" in result.out


@pytest.mark.parametrize(
    ("wrong", "case", "claim"),
    [
        ("late:400", "test_long_output", TOKEN),
        ("prompt:3000", "test_long_prompt", TOKEN),
        ("exactly:513", "test_around_each_boundary", TOKEN),
        ("prompt:400", "test_conversation", TOKEN),
        ("load:40", "test_a_full_batch_is_aborted", TOKEN),
        ("load:20", "test_a_full_batch_drains", TOKEN),
        ("stream", "test_chunks_join_to_the_whole_answer", TEXT),
        ("leak", "test_a_stream_leaks_nothing_past_a_stop", "an answer goes on past its stop string"),
        ("endless", "test_chunks_join_to_the_whole_answer", "does not say why it ended"),
        ("usage", "test_chunks_join_to_the_whole_answer", f"the usage {TEXT}"),
        ("picky", "test_parameter[parameter=logit_bias]", TEXT),
        ("chat", "test_chat", TEXT),
        ("tools", "test_tool_calls", f"the tool calls {TEXT}"),
        ("reasoning", "test_reasoning", f"the reasoning {TEXT}"),
        ("choices", "test_several_choices", TEXT),
        ("twins", "test_sampled_choices_differ", "all sampled choices are equal"),
        ("schema", "test_structured_output[structure=schema]", TEXT),
        ("logit_bias", "test_parameter[parameter=logit_bias]", TEXT),
        ("flush", "test_upkeep_changes_nothing[kind=flush]", TOKEN),
        ("stale", "test_upkeep_changes_nothing[kind=flush]", "lowers acceptance"),
        ("worn", "test_canaries_outlive_arrivals_and_aborts", "lowers acceptance"),
        ("useless", "test_long_output", "the drafter is broken"),
        ("tired:270", "test_long_output", "acceptance collapses late in an output"),
        ("far:2000", "test_acceptance_in_a_long_context", "acceptance collapses in a long context"),
    ],
)
def test_each_way_of_being_wrong_fails_its_case(judge, project, wrong, case, claim):
    result = judge(wrong, case)
    assert result.status == 1 and claim in result.out and "failed" in project.verdicts().values()


@pytest.mark.parametrize(
    ("wrong", "case"),
    [("chat", "test_chat"), ("tools", "test_tool_calls"), ("schema", "test_structured_output[structure=schema]")],
)
def test_a_coarse_precision_excuses_no_wrong_route(judge, wrong, case):
    assert judge(wrong, case, "--precision=f16").status in (1, 3)


def test_queries_are_judged_with_one_server_up_at_a_time(judge):
    assert [judge(wrong, "test_chat", head="in_turn = true").status for wrong in ("no", "chat")] == [0, 1]


def test_quick_leaves_out_the_long_and_loaded_cases(project):
    listed = project.cli("list", "--quick", "--baseline=127.0.0.1:1", "--candidate=127.0.0.1:2").out
    assert "test_routes.py" in listed and not any(name in listed for name in SUITES[2:])
    assert "exclude each other" in project.cli("list", "--quick", "--full").err


def listed(text, *rows):
    return Choice(
        text,
        listings=tuple((token, -1.0, [(token, -1.0), (rival, -1.0 - gap), ("~", -9.0)]) for token, rival, gap in rows),
    )


@pytest.mark.parametrize(
    ("found", "noise"),
    [
        ("The dog ran", Tie.SHOWN),
        ("The cow sat", Tie.NONE),  # Its token was not listed.
        ("A cat sat", Tie.NONE),  # It was, but far below.
        ("The cat ran", Tie.NONE),  # The near-tie came earlier, and did not lead there.
        ("The cat", Tie.NONE),
    ],
)
def test_only_a_near_tie_at_the_difference_excuses_it(found, noise):
    right = listed("The cat sat", ("The", "A", 3), (" cat", " dog", 0.1), (" sat", " ran", 2))
    assert near_tie(right, Choice(found), 0.2) is noise
    wrapped = replace(right, text=f"<{right.text}>")  # As a parser might rewrite it.
    assert near_tie(wrapped, Choice(f"<{found}>"), 0.2) is noise


@pytest.mark.parametrize(
    ("rival", "found", "tie"),
    [
        (" ", "The  cow", Tie.SHOWN),
        (" ", "The,cow", Tie.NONE),
        ("<eos>", "The", Tie.SHOWN),
        ("<eos>", "The cow", Tie.UNKNOWN),
        ("\ufffd", "Theé", Tie.SHOWN),
        ("\ufffd", "The cow", Tie.NONE),
    ],
)
def test_a_rival_without_letters_excuses_only_its_own_text(rival, found, tie):
    assert near_tie(listed("The cat", ("The", "A", 3), (" cat", rival, 0.1)), Choice(found), 0.2) is tie


def test_a_token_that_a_grammar_forced_leaves_a_later_difference_in_doubt():
    right = listed("{a", ("a", "b", 3))
    forced = replace(right, listings=(("{", -30.0, [("x", -1.0), ("y", -2.0)]), *right.listings))
    assert near_tie(forced, Choice("{b"), 0.2) is Tie.UNKNOWN


def test_a_window_is_read_from_the_config(tmp_path):
    assert model_boundaries(tmp_path) == model_boundaries(None) == {}
    (tmp_path / "config.json").write_text('{"text_config": {"sliding_window": 1024}}')
    assert model_boundaries(tmp_path) == {"window": 1024}
    (tmp_path / "config.json").write_text('{"sliding_window": 1024, "use_sliding_window": false}')
    assert model_boundaries(tmp_path) == {}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Query("", 4), "empty prompt"),
        (lambda: Query("a", 4, n=0), "n=0"),
        (lambda: Query("a", 4, regex="a", choice=("a",)), "only one of"),
        (lambda: Query("a", 4, choice="yes"), "a list of texts"),
        (lambda: Upkeep("nap"), "'nap' is not one of"),
        (lambda: Wait(1, seconds=-1), "-1 seconds"),
    ],
)
def test_impossible_requests_name_their_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
