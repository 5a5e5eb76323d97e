"""The subject for outside engines, against toy servers on loopback."""

import os
import socket
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from test_clients import toy_tokenizer
from toy_server import serving

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.scenario import Abort, Scenario, Submit, Wait
from specparity.harness.core import tolerance as tolerances
from specparity.harness.core.options import Options
from specparity.harness.core.tolerance import Tolerance, precision_named
from specparity.harness.core.verdicts import Deferred, EngineError, NotExercised, Unsupported
from specparity.harness.drivers.served.config import load_config
from specparity.harness.judging.open import open_subject
from specparity.harness.plugin.cells import settable_axes

TOY = f"'{sys.executable}' '{Path(__file__).with_name('toy_server.py')}' {{port}}"
LOOP = Request("r", tuple(b"abcdefg abcdefg abcdefg ab"), 12)
ONE = Scenario.together(LOOP)


@pytest.fixture
def pair():
    """Opens a subject on two toy servers, and returns it with their toys."""
    with ExitStack() as stack:

        def open_pair(both=(), baseline=(), candidate=(), **options):
            first = stack.enter_context(serving(**dict(both) | dict(baseline)))
            second = stack.enter_context(serving(**{"drafts": 4} | dict(both) | dict(candidate)))
            engine = "openai" if "dialect" in both else "llamacpp"
            subject = open_subject(Options(engine=engine, baseline=first.url, candidate=second.url, **options))
            return stack.enter_context(closing(subject)), first.toy, second.toy

        yield open_pair


def configured(tmp_path, text, **options):
    (tmp_path / "pair.toml").write_text(f'engine = "llamacpp"\n{text}')
    return Options(config=tmp_path / "pair.toml", logs=tmp_path / "logs", **options)


def commands(baseline="", candidate="drafts=4"):
    return f'[baseline]\ncommand = "{TOY} {baseline}"\n[candidate]\ncommand = "{TOY} {candidate}"\n'


def pids(tmp_path, role):
    lines = (tmp_path / "logs" / f"{role}.log").read_text().splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("pid")]


def alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def regrets(subject, request, tokens):
    scores = subject.scorer(subject.settings).score(request, tokens, None)
    chosen = np.where(scores.ids == np.array(tokens)[:, None], scores.logprobs, -np.inf).max(axis=1)
    return scores.logprobs[:, 0] - chosen


def output(subject, scenario=ONE, **settings):
    return subject.driver.run(replace(subject.settings, **settings), scenario).outputs["r"]


@pytest.mark.parametrize("both", [{}, {"dialect": "logprobs"}])
def test_every_token_is_scored_after_a_first_difference(pair, both):
    subject, _, _ = pair(both)
    request = replace(LOOP, prompt=subject.prompts.short[0])
    tokens = list(output(subject, Scenario.together(request)).tokens)
    tokens[3] = int(subject.scorer(subject.settings).score(request, tuple(tokens), None).ids[3, 1])
    rest = output(subject, Scenario.together(replace(request, prompt=(*request.prompt, *tokens[:4])))).tokens
    found = regrets(subject, request, (*tokens[:4], *rest[:4], rest[5]))
    assert list(found > 0) == [False] * 3 + [True] + [False] * 4 + [rest[5] != rest[4]]


def test_the_baselines_own_tokens_cost_nothing_to_score_and_run_once(pair):
    subject, baseline, _ = pair()
    tokens = output(subject, drafter=None, prefix_cache=False).tokens
    asked = len(baseline.bodies)
    assert output(subject, drafter=None, prefix_cache=False).tokens == tokens
    assert not regrets(subject, LOOP, tokens).any()
    assert len(baseline.bodies) == asked


def test_each_run_starts_cold_and_warms_up_within(pair):
    subject, _, _ = pair()
    twice = Scenario.in_turn(replace(LOOP, id="first"), LOOP)
    for _ in range(2):
        outputs = subject.driver.run(subject.settings, twice).outputs
        assert [each.cached_tokens for each in outputs.values()] == [0, len(LOOP.prompt) - 1]
    assert output(subject, twice, prefix_cache=False).cached_tokens == 0


def test_an_abort_comes_after_as_many_tokens_as_steps(pair):
    subject, _, _ = pair()
    aborted = output(subject, Scenario((Submit(LOOP), Wait(3), Abort("r"))))
    assert (aborted.tokens, aborted.finish_reason) == (output(subject).tokens[:3], "abort")


def test_without_logprobs_a_difference_fails_in_float32_and_is_undecided_otherwise(pair):
    def judged(**options):
        subject, _, _ = pair({"dialect": "text"}, candidate={"noise": 3.0}, **options)
        request = replace(LOOP, prompt=subject.prompts.short[0])
        return regrets(subject, request, output(subject, Scenario.together(request)).tokens)

    assert np.isinf(judged(precision="fp32")).any()
    with pytest.raises(NotExercised, match="cannot be told from a bug"):
        judged()


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"candidate": {"parameters": 999}}, "different models: n_params is 1000 and 999"),
        ({"both": {"dialect": "text"}, "candidate": {"model": "other"}}, "different models: model is toy and other"),
        ({"baseline": {"drafts": 4}}, "the baseline accepted drafts"),
    ],
)
def test_a_pair_that_cannot_be_compared_is_refused(pair, sides, message):
    with pytest.raises(InputError, match=message):
        pair(**sides)


def test_names_that_the_user_gave_are_no_sign_of_different_models(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=OSError))  # no tokenizer of those names
    with serving(dialect="text") as first, serving(dialect="text", model="toy-spec") as second:
        sides = {"engine": "openai", "baseline": first.url, "candidate": second.url}
        with pytest.raises(InputError, match=r"model is toy and toy-spec; .* each server's `model`"):
            open_subject(Options(**sides))
        named = configured(tmp_path, "baseline.model = 'toy'\ncandidate.model = 'toy-spec'", **sides)
        with closing(open_subject(named)) as subject:
            assert subject.driver.describe().model == "toy-spec"


def test_token_ids_are_not_given_to_a_server_that_takes_text(pair, tmp_path):
    (tmp_path / "ids.jsonl").write_text('"one"\n[5, 9]')
    subject, _, _ = pair({"dialect": "logprobs"}, prompts=tmp_path / "ids.jsonl")
    assert "line 2: token ids cannot be sent" in subject.environment()["prompts_left_out"]
    (tmp_path / "ids.jsonl").write_text("[5, 9]")
    with pytest.raises(InputError, match="line 1: token ids cannot be sent"):
        pair({"dialect": "logprobs"}, prompts=tmp_path / "ids.jsonl")
    with pytest.raises(InputError, match="only the baseline shows token ids"):
        pair({"dialect": "ids"}, candidate={"dialect": "logprobs"}, model=toy_tokenizer(tmp_path))


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("stall", "no answer within 5 s"),
        ("dribble", "no answer within 5 s"),
        ("drop", "broke off"),
        ("html", r"no JSON: <html> \[2Jhello\n  request:  curl"),
        ("shape", r'makes no sense.*\n  answer:   {"tokens": 3}\n  request:  curl'),
        ("token", "'256' is not a token"),
        ("400", "HTTP 400"),
        ("500", "HTTP 500"),
    ],
)
def test_a_server_in_trouble_is_an_engine_error_and_later_cases_go_on(pair, trouble, message):
    subject, _, candidate = pair(timeout=5.0 if trouble in ("stall", "dribble") else 120.0)
    candidate.trouble = trouble
    with pytest.raises(EngineError, match=f"^candidate: .*{message}"):
        output(subject)
    candidate.trouble = ""
    assert output(subject).acceptance.accepted


def test_nonsense_from_an_openai_server_comes_with_its_request(pair):
    subject, _, candidate = pair({"dialect": "logprobs"})
    candidate.trouble = "shape"
    with pytest.raises(EngineError, match=r"makes no sense: KeyError.*\n  answer: .*\n  request:  curl"):
        output(subject, Scenario.together(replace(LOOP, prompt=subject.prompts.short[0])))


def test_a_refused_first_request_keeps_its_cause(pair):
    with pytest.raises(EngineError, match=r"/v1/completions answered HTTP 400.*extra fields.*colour"):
        pair({"dialect": "text"}, candidate_args='{"colour": 1}')


def test_another_kind_of_server_is_told_from_llama_cpp(pair):
    with pytest.raises(EngineError, match=r"candidate: .*/props answered HTTP 404.*--engine openai"):
        pair(candidate={"dialect": "text"})


def test_a_request_that_both_sides_refuse_is_unsupported(pair):
    subject, baseline, candidate = pair()
    baseline.trouble = candidate.trouble = "400"
    with pytest.raises(Unsupported, match="without speculation too"):
        output(subject)


def test_a_server_that_keeps_stalling_is_given_up(pair):
    subject, _, candidate = pair(timeout=5.0)
    candidate.trouble = "stall"
    for message in ["no answer"] * 3 + ["not asked"]:
        with pytest.raises(EngineError, match=message):
            output(subject)


def test_a_closed_port_is_an_engine_error():
    with socket.socket() as held, serving() as baseline:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match="candidate: nothing answers"):
            open_subject(
                Options(engine="llamacpp", baseline=baseline.url, candidate=f"127.0.0.1:{held.getsockname()[1]}")
            )


def test_a_key_comes_from_the_environment_and_reaches_no_message(pair, monkeypatch):
    monkeypatch.delenv("SPECPARITY_API_KEY", raising=False)
    with pytest.raises(EngineError, match=r"set \$SPECPARITY_API_KEY"):
        pair({"key": "hunter2"})
    monkeypatch.setenv("SPECPARITY_API_KEY", "hunter2")
    subject, _, candidate = pair({"key": "hunter2"})
    assert "Bearer $SPECPARITY_API_KEY" in output(subject).reproduce
    candidate.trouble = "500"
    with pytest.raises(EngineError, match="you sent Bearer") as caught:
        output(subject)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_started_servers_are_logged_without_the_key_restarted_and_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPARITY_API_KEY", "hunter2")
    with closing(open_subject(configured(tmp_path, commands(candidate=r"trouble='\"die\"'")))) as subject:
        with pytest.raises(EngineError, match=r"candidate: .*broke off"):
            output(subject)
        assert output(subject, Scenario.together(replace(LOOP, max_new_tokens=1))).tokens
    started = pids(tmp_path, "baseline") + pids(tmp_path, "candidate")
    assert len(started) == 3 and not any(map(alive, started))
    assert "key ***" in (tmp_path / "logs" / "candidate.log").read_text()


def test_a_log_holds_no_key_of_the_other_side(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECPARITY_API_KEY", "hunter2-for-the-baseline")
    monkeypatch.setenv("SPECPARITY_CANDIDATE_API_KEY", "hunter2")
    open_subject(configured(tmp_path, commands())).close()
    assert "key ***\n" in (tmp_path / "logs" / "candidate.log").read_text()


def test_servers_stop_when_the_harness_is_killed(tmp_path):
    options = configured(tmp_path, commands())
    code = (
        "import os; from pathlib import PosixPath; from specparity.harness.core.options import Options\n"
        "from specparity.harness.judging.open import open_subject\n"
        f"kept = open_subject({options!r}); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    started, deadline = pids(tmp_path, "baseline") + pids(tmp_path, "candidate"), time.monotonic() + 30
    while any(map(alive, started)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(started) == 2 and not any(map(alive, started))


@pytest.mark.parametrize(
    ("command", "error", "message"),
    [
        ("no-such-program {port}", InputError, "cannot run no-such-program"),
        (f"{TOY} colour=1", EngineError, "did not start: it ended with status 1, after: TypeError.*candidate.log"),
        ("sleep 60 {port}", EngineError, "not healthy within 3 s.*/health gave no answer"),
        (TOY + r""" key='\"hunter2\"'""", EngineError, r"/health answered HTTP 401: set \$SPECPARITY_API_KEY"),
    ],
    ids=["missing", "crashes", "never healthy", "wants a key"],
)
def test_a_server_that_does_not_start_says_why(tmp_path, command, error, message):
    patience = 3 if command.startswith("sleep") else 30
    text = f'start_timeout = {patience}\n[candidate]\ncommand = "{command}"'
    with serving() as baseline, pytest.raises(error, match=message):
        open_subject(configured(tmp_path, text, baseline=baseline.url))


def test_an_address_that_is_taken_is_not_mistaken_for_our_server(tmp_path):
    with serving() as stranger, pytest.raises(InputError, match="already listens"):
        open_subject(configured(tmp_path, f'[candidate]\ncommand = "sleep 60"\nurl = "{stranger.url}"'))


def test_in_turn_one_server_is_up_and_a_deferred_case_keeps_its_runs(tmp_path):
    with closing(open_subject(configured(tmp_path, "in_turn = true\n" + commands()))) as subject:

        def case():
            subject.driver.begin_case("case")
            runs = [subject.driver.run(subject.settings, ONE) for _ in range(2)]
            assert runs[0] is not runs[1]
            return regrets(subject, LOOP, runs[0].outputs["r"].tokens)

        with pytest.raises(Deferred):
            case()
        assert not alive(*pids(tmp_path, "baseline"))
        subject.driver.next_turn()
        assert not case().any() and not alive(*pids(tmp_path, "candidate"))


def test_settings_become_flags_and_each_group_starts_once(tmp_path):
    text = (
        commands(candidate="drafts={num_steps}")
        + "[candidate.flags]\ngraphs.true = 'noise=0'\ndrafter.draft_model = ''"
    )
    options = configured(tmp_path, text)
    assert settable_axes(options) == {"num_steps", "graphs", "drafter"}
    with closing(open_subject(options)) as subject:
        deep = output(subject, page_size=4).acceptance
        with pytest.raises(Deferred):
            output(subject, num_steps=1, graphs=True)
        with pytest.raises(Unsupported, match="no flags for drafter=mtp"):
            output(subject, drafter="mtp")
        subject.driver.next_turn()
        assert output(subject, num_steps=1, graphs=True).acceptance.drafted < deep.drafted
    assert len(pids(tmp_path, "candidate")) == 2 and len(pids(tmp_path, "baseline")) == 1
    assert "drafts=1 noise=0" in (tmp_path / "logs" / "candidate.log").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("in-turn = true", "unknown key 'in-turn'; did you mean in_turn"),
        ("in_turn = 'yes'", "in_turn must be true or false"),
        ("in_turn = true", "needs a command for both"),
        ("timeout = -1", "timeout must be above 0"),
        ("precision = 'fp7'", "precision 'fp7' is not one of"),
        ("schema = 2", "it has schema 2"),
        ("[candidate]\ncommand = 'serve'", "needs {port} in it, or else candidate.url"),
        ("[candidate]\ncommand = 'serve {prot}'", "'prot' is neither port nor a setting"),
        ("[candidate]\ncommand = 'serve {port} > log'", "not run by a shell"),
        ("[candidate]\ncommand = 'serve \"x'", "no closing quotation"),
        ("[candidate]\ncommand = 'serve\xa0{port}'", "no-break space"),
        ("[candidate]\nkey_variable = 'sk-secret'", "must name an environment variable"),
        ("[candidate]\nkey_variable = 'hf_secret'", "must name an environment variable"),
        ("[candidate]\ncommand = ''", "candidate.command is empty"),
        ("[candidate]\ncommand = 'GPU=1 serve {port}'", "put GPU into candidate.env"),
        ("[baseline]\nhealth = '/ok'", "baseline has flags, env or health, and no command"),
        ("[settings]\ntopk = 0", "topk=0"),
        ("[candidate", "not valid TOML"),
    ],
)
def test_a_bad_configuration_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"pair.toml.*{message}"):
        settable_axes(configured(tmp_path, text))


def test_the_command_line_wins_over_the_file_whose_paths_are_its_own(tmp_path):
    config = load_config(
        configured(tmp_path, "prompts = 'p.txt'\ntimeout = 7\n" + commands(), candidate="h:1", timeout=9)
    )
    assert (config.options.prompts, config.options.timeout) == (tmp_path / "p.txt", 9)
    assert (config.candidate.command, config.candidate.connection.may_flush) == (None, False)
    assert config.baseline.connection.may_flush


def test_a_sides_own_model_is_used_and_may_lie_beside_the_file(tmp_path):
    (tmp_path / "plain").mkdir()
    config = load_config(configured(tmp_path, "model = 'other'\nbaseline.model = 'plain'"))
    assert config.baseline.given and config.baseline.connection.model == str(tmp_path / "plain")


def test_precisions_go_by_their_usual_names():
    names = {
        "BF16": "bfloat16",
        "fp8_e4m3": "8bit",
        "Q8_0": "8bit",
        "Q4_K_M": "4bit",
        "nvfp4": "4bit",
        "F32": "float32",
    }
    assert {name: precision_named(name) for name in names} == names


def test_the_summed_regret_limit_keeps_its_false_alarm_rate_and_has_power(monkeypatch):
    monkeypatch.setattr(tolerances, "TEST_ALPHA", 1e-3)
    random = np.random.default_rng(0)
    margins = np.cumsum(np.c_[np.zeros(300), random.exponential(1.5, (300, 3))], axis=1)
    limit = Tolerance(1.0, 2.0, scale=0.2).summed_regret_limit(margins)

    def sums(scale):
        noise = random.laplace(0, scale, (4000, *margins.shape)) * (margins > 0)
        chosen = margins[np.arange(300), (noise - margins).argmax(axis=2)]
        return np.where(chosen <= 2.0, chosen, 0).sum(axis=1)

    assert (sums(0.2) > limit).mean() <= 1e-3 and (sums(0.6) > limit).mean() > 0.9


def test_the_limits_against_a_recording_are_the_tails_they_claim_to_be():
    from scipy import stats

    for count in (1, 40, 300, 100_000):
        assert tolerances.loss_limit(count) == stats.poisson.isf(
            tolerances.TEST_ALPHA, count * tolerances.LOST_BY_NOISE
        )
        assert stats.gamma.sf(tolerances.mean_error_limit(1, count) * count, count) <= tolerances.TEST_ALPHA
