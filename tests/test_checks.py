"""Corners of the checks: what must not raise an alarm, and what must even under noise."""

from dataclasses import replace

import pytest

from specparity.engine.cache.prefixes import Caches
from specparity.engine.sampling import draws
from specparity.engine.trace import Advanced, Released
from specparity.harness import (
    Acceptance,
    Automaton,
    LoadAdapter,
    Output,
    Request,
    Sampling,
    Scenario,
    Submit,
    Wait,
    assert_acceptance_is_the_oracles,
    assert_same_tokens,
    cli,
)
from specparity.harness.checks.asserts.sampling import assert_follows_distribution
from specparity.harness.checks.judge import judge
from specparity.harness.checks.judged_run import RequestStory
from specparity.harness.checks.outputs.tokens import _place_in_its_step
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Failure, NotExercised
from specparity.harness.faults.definition import wrapped
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.prompts.tiny import random_prompt

PROMPT = random_prompt(0, 14)


@pytest.fixture(scope="module")
def play():
    runner = CaseRunner(reference_subject(Options()))

    def judged(*events, **settings):
        scenario = Scenario(tuple(Submit(one) if isinstance(one, Request) else one for one in events))
        return runner.judged(replace(runner.subject.settings, **settings), scenario)

    yield judged
    runner.subject.close()


@pytest.mark.parametrize(
    "settings", [{"max_num_batched_tokens": 64}, {"num_steps": 1, "topk": 32, "num_draft_tokens": 3}]
)
def test_warm_up_with_a_budget_that_no_batch_can_fill(play, settings):
    run = play(Request("r", PROMPT[:3], 4), warmup=True, max_num_seqs=1, **settings)
    assert run.evidence["warm-up passes"]


def test_one_adapter_under_two_spellings_shares_its_blocks(play):
    loads = LoadAdapter("a", "lora_a"), LoadAdapter("b", str(MODELS / "lora_a"))
    run = play(*loads, Request("first", PROMPT, 2, "a"), Wait(), Request("second", PROMPT, 2, "b"))
    assert run.outputs["second"].cached_tokens == len(PROMPT) - 1


def overtaken_turn(play):
    slow = Request("slow", (*PROMPT[:3], 9, 9), 30, ignore_eos=True, conversation="talk")
    later = Request("later", PROMPT, 2, conversation="talk")
    return play(slow, Wait(2), later, Wait(), Request("last", PROMPT, 2), commit_policy="per_conversation")


def test_an_older_turn_that_still_runs_evicts_nothing(play):
    assert overtaken_turn(play).outputs["last"].cached_tokens == len(PROMPT) - 1


def test_superseding_too_much_is_seen(play, monkeypatch):
    def every_step(caches, turn, supersede=Caches.supersede):
        turn.took_its_turn = False
        supersede(caches, turn)

    monkeypatch.setattr(Caches, "supersede", every_step)
    with pytest.raises(Failure, match="no new turn had outdated"):
        overtaken_turn(play)


def test_an_ignored_seed_is_seen_under_noise(play, monkeypatch):
    requests = [Request(f"r{n}", PROMPT, 8, sampling=Sampling(2.0, seed=n)) for n in range(4)]
    first = play(*requests, dtype="float32")
    assert_same_tokens(play(*requests, dtype="float32"), first)
    monkeypatch.setattr(
        draws, "keyed_draws", lambda seeds, positions, own=draws.keyed_draws: own(seeds + 99, positions)
    )
    with pytest.raises(Failure, match="do not repeat"):
        assert_same_tokens(play(*requests, dtype="float32"), first)


def test_a_wrong_count_in_the_first_step_is_not_put_down_to_start_up(play):
    run = play(Request("r", PROMPT, 12, ignore_eos=True))
    story = run.stories["r"]
    per_step = (0,) * 11 if story.output.acceptance.per_step[0] else (1, *(0,) * 9)
    story.output = replace(story.output, acceptance=Acceptance(sum(per_step), per_step=per_step))
    with pytest.raises(Failure, match=r"request r, step 1\)"):
        assert_acceptance_is_the_oracles(run)


def test_steps_that_do_not_make_the_output_are_the_engines_error(play):
    run = play(Request("r", PROMPT, 12, ignore_eos=True))
    story = run.stories["r"]
    story.output = replace(story.output, acceptance=Acceptance(0, per_step=(0,) * 12))
    with pytest.raises(EngineError, match="contradicts itself in request r"):
        assert_acceptance_is_the_oracles(run)


def test_comparing_nothing_is_no_pass(play):
    with pytest.raises(NotExercised, match="no comparable request"):
        assert_same_tokens(play(Request("r", PROMPT, 2)), play(Request("r", PROMPT[1:], 2)))


def test_a_checkpoint_that_drafts_chains_is_not_asked_for_trees(capsys):
    checkpoints = f"--model={MODELS / 'dense'}", f"--draft={MODELS / 'pard'}"
    assert cli.main(["run", *checkpoints, "workload=short"]) == 0
    assert "does not offer trees" in capsys.readouterr().out


def starving(call, scheduler, lease, plan):
    if not plan.decodes:
        call(scheduler, lease, plan)


def never_done(call, scheduler, lease, plan):
    lease.tokens_in_flight = 0
    call(scheduler, lease, plan)


@pytest.mark.parametrize(
    ("wrappers", "claim"),
    [
        ({"scheduler:Scheduler.schedule_decode": starving}, "leaves out a request that could decode"),
        ({"scheduler:Scheduler.schedule_decode": never_done}, "spent on a request that is at its limit"),
        ({"scheduler:Scheduler.chunk_length": lambda call, *args: min(call(*args), 9)}, "wrong bounds"),
        ({"warmup:WarmUp.sizes": lambda call, own: call(own)[::-2]}, "warm-up skips sizes"),
        ({"engine:Engine.output": lambda call, *args: replace(call(*args), top_logprobs=None)}, "lacks what was asked"),
        ({"engine:Engine.output": lambda call, *args: replace(call(*args), prompt_logprobs=())}, "not asked for"),
    ],
)
def test_bugs_that_change_no_token_are_seen(play, wrappers, claim):
    requests = [Request(id, PROMPT, 6, ignore_eos=True, logprobs=2) for id in "ab"]
    with wrapped(wrappers), pytest.raises(Failure, match=claim):
        play(*requests, overlap=True, warmup=True, max_num_seqs=2)


def test_evicting_too_much_is_seen(play):
    events = Request("a", PROMPT, 2), Wait(), Request("b", PROMPT[::-1], 2)
    assert play(*events, max_total_tokens=30).evidence["evictions under pressure"]
    everything = {"cache.pages:PagePool.victims": lambda call, pool, count: list(pool.idle)}
    with wrapped(everything), pytest.raises(Failure, match="room that nobody took"):
        play(*events, max_total_tokens=30)


def test_ranks_that_agree_on_a_wrong_length_are_seen(play):
    run = play(Request("r", PROMPT, 4), tp=2)
    run.trace.events[:] = [replace(e, length=0) if isinstance(e, Advanced) else e for e in run.trace.events]
    with pytest.raises(Failure, match="does not hold what its host settled"):
        judge(run.subject, replace(run.played, replicas=()))


def test_a_graph_larger_than_any_batch_leaves_no_gap_in_warm_up(play):
    run = play(Request("r", PROMPT[:5], 8), topk=4, graphs=True, graph_sizes=(8,), max_num_seqs=2, warmup=True)
    assert run.evidence["warm-up passes"]


def test_a_wrongly_accepted_draft_is_not_drawn_as_expected(play):
    request = Request("r", PROMPT, 12, ignore_eos=True)
    draft = next(event.tokens[0] for event in play(request).stories["r"].decodes if len(event.tokens) > 1)
    without_it = Automaton((tuple((token, 0) for token in range(256) if token != draft),))
    unmasked = {"sampling.masks:Masks.forbidden": lambda call, *args: call(*args) & False}
    with wrapped(unmasked), pytest.raises(Failure, match=rf"\n  `- {draft} \S+ +<- actual path\n"):
        play(replace(request, constraint=without_it))


def test_a_wrong_cached_value_names_its_layer():
    subject = reference_subject(Options())
    run = subject.driver.run(subject.settings, Scenario.together(Request("r", PROMPT, 2)))
    next(run.trace.of(Released)).kv["target"][2:, 1, 5] += 1
    with pytest.raises(Failure, match=r"(?s)position 5.*in V of attention layer 2"):
        judge(subject, run)


@pytest.mark.parametrize(
    ("index", "words"),
    [(0, ""), (2, ", draft 2 of the 2 accepted drafts of the request's step 1"), (4, "the bonus token after the 0")],
)
def test_a_wrong_token_is_placed_in_its_step(index, words):
    output = Output((5,) * 5, "length", acceptance=Acceptance(2, per_step=(2, 0)))
    story = RequestStory(Request("r", (3,), 5), None, output)
    place = _place_in_its_step(story, index)
    assert words in place and bool(place) == bool(words)
    assert not _place_in_its_step(replace(story, output=replace(output, tokens=(5,) * 9)), index)


def test_a_run_without_samples_has_no_distribution(play):
    with pytest.raises(NotExercised, match="no request sampled a token"):
        assert_follows_distribution(play(Request("r", PROMPT, 2)))
