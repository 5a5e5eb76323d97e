"""The real suites on toy servers, through the command line."""

import json
import threading
import zlib
from contextlib import ExitStack
from pathlib import Path

import pytest
import toy_engine
from test_clients import toy_tokenizer
from test_outside import commands, pids
from toy_server import Refusal, Toy, serving

from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports.records import Case, Report

PARITY = "test_speculation_matches_plain[workload=concurrent]"
STOPS = "test_stop_inside_an_accepted_run"
HITS = "test_a_hit_costs_neither_reuse_nor_acceptance"
SCORES = "test_scores_stay_within_noise"
WHOLE_RUN = "test_near_misses_do_not_add_up"


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **fields: stack.enter_context(serving(**fields)).url


@pytest.fixture
def judge(project, serve):
    def run(*args, both=(), **candidate):
        engine = "openai" if "dialect" in both else "llamacpp"
        urls = serve(**dict(both)), serve(**{"drafts": 4} | dict(both) | candidate)
        return project.cli(
            "run", "--report=out", f"--engine={engine}", "--baseline", urls[0], "--candidate", urls[1], *args
        )

    return run


def test_a_correct_pair_passes_every_case_that_it_can_be_asked(judge, project):
    assert judge("--quick", both={"loras": 2}).status == 0
    judged = {case["suite"] for case in project.report()["cases"] if case["verdict"] == "passed"}
    suites = "logprobs lora_toggle options prefix_parity regression resources sampling stops tree_parity whole_run"
    assert judged == set(suites.split())


def test_two_urls_are_enough(project, serve):
    result = project.cli("run", "--baseline", serve(), "--candidate", serve(drafts=4), "--assume-speculation", STOPS)
    assert result.status == 0 and "it needs --engine llamacpp" in result.out


@pytest.mark.parametrize("dialect", ["ids", "trt", "logprobs", "text", "chat"])
def test_each_openai_dialect_passes_when_right_and_fails_when_wrong(judge, tmp_path, dialect):
    flags = (
        f"--model={toy_tokenizer(tmp_path)}",
        "--precision=f32",
        *["--assume-speculation"] * (dialect in ("text", "chat")),
    )
    cases = (
        PARITY,
        "test_odd_prompts",
        STOPS,
        "test_aborts_leave_nothing_behind",
        "test_penalties_count_accepted_drafts[penalty=frequency]",
    )
    assert judge(*flags, *cases, both={"dialect": dialect}).status == 0
    assert judge(*flags, PARITY, both={"dialect": dialect}, noise=1.0).status == 1


@pytest.mark.parametrize(
    ("flaw", "case", "claim"),
    [
        ({"flaw": "accepts_near"}, "test_speculation_matches_plain", "a greedy token is not the reference's"),
        ({"flaw": "overruns_limit"}, f"{STOPS}[stop=length]", "runs past its stop"),
        ({"flaw": "passes_stop"}, f"{STOPS}[stop=string]", "runs past its stop"),
        ({"flaw": "skips_penalty"}, "test_penalties_count_accepted_drafts", "a greedy token is not the reference's"),
        ({"noise": 0.015}, SCORES, "by more than noise on average"),
    ],
)
def test_a_flaw_fails_with_the_request_that_shows_it(judge, flaw, case, claim):
    result = judge(case, **flaw)
    assert result.status == 1 and claim in result.out
    assert "curl -s http://127.0.0.1" in result.out


def test_the_whole_run_judges_the_same_tokens_however_the_run_is_divided(judge, project):
    cases = (WHOLE_RUN, PARITY, "test_odd_prompts", HITS)
    assert judge(*cases).status == 0
    together = project.cases()[WHOLE_RUN]["evidence"]["greedy tokens of the whole run"]
    Path("pair.toml").write_text('engine = "llamacpp"\nin_turn = true\n' + commands(candidate="drafts=4"))
    assert project.cli("run", "--config=pair.toml", "--report=out", *cases).status == 0
    assert project.cases()[WHOLE_RUN]["evidence"]["greedy tokens of the whole run"] == together
    assert judge(WHOLE_RUN).status == 0
    assert project.cases()[WHOLE_RUN]["evidence"]["greedy tokens of the whole run"] == together >= 400


def test_near_misses_that_each_case_allows_fail_the_whole_run(judge, project):
    cases = ("test_tree_parity.py", "test_prefix_parity.py", "test_penalties_count_accepted_drafts", WHOLE_RUN)
    result = judge("--precision=q8_0", *cases, flaw="takes_runner_up")
    assert [name for name, verdict in project.verdicts().items() if verdict == "failed"] == [WHOLE_RUN]
    assert "more often than noise explains" in result.out and "curl -s http://127.0.0.1" in result.out
    assert judge("--precision=q8_0", WHOLE_RUN, flaw="takes_runner_up").status == 1


def test_a_baseline_beyond_its_precision_cannot_judge(judge, monkeypatch):
    draws = iter(range(1, 1 << 30))
    monkeypatch.setattr(Toy, "noise_seed", property(lambda self: next(draws), lambda self, value: None))
    result = judge(PARITY, both={"noise": 2.0}, flaw="takes_runner_up")
    assert result.status == 3 and "the baseline is too noisy to judge" in result.out


def test_a_baseline_without_logprobs_that_does_not_repeat_cannot_judge(project, serve, monkeypatch):
    draws = iter(range(1, 1 << 30))
    monkeypatch.setattr(Toy, "noise_seed", property(lambda self: next(draws), lambda self, value: None))
    urls = "--baseline", serve(dialect="text", noise=2.0), "--candidate", serve(dialect="text", drafts=4)
    result = project.cli("run", *urls, "--assume-speculation", "--precision=f32", PARITY)
    assert result.status == 3 and "the baseline is too noisy to judge" in result.out


@pytest.mark.parametrize(("spoiled", "status"), [(range(12), 0), (range(24), 1)], ids=["as by noise", "all"])
def test_seeds_must_decide_some_samples(judge, monkeypatch, spoiled, status):
    def native(toy, body):
        return usual(toy, body | {"seed": next(fresh)} if toy.drafts and body.get("seed") in spoiled else body)

    usual, fresh = Toy._native, iter(range(1000, 1 << 30))
    monkeypatch.setattr(Toy, "_native", native)
    result = judge("--precision=q4_0", "test_a_seed_decides_the_sample")
    assert (result.status, "seeded requests do not repeat" in result.out) == (status, bool(status))


def test_seeds_are_not_judged_where_scores_do_not_repeat(judge, monkeypatch):
    draws = iter(range(1, 1 << 30))
    monkeypatch.setattr(Toy, "noise_seed", property(lambda self: next(draws), lambda self, value: None))
    monkeypatch.setattr("specparity.harness.checks.asserts.same._MOVED_BY_NOISE", 0.2)
    result = judge("--precision=q4_0", "test_a_seed_decides_the_sample", "-n0", noise=0.15)
    assert result.status == 0 and "not judged under scores that change from one run to the next" in result.out


def test_coarser_formats_are_judged_over_more_tokens(judge, project):
    def tokens(precision):
        assert judge(f"--precision={precision}", WHOLE_RUN).status == 0
        return project.cases()[WHOLE_RUN]["evidence"]["greedy tokens of the whole run"]

    assert tokens("bf16") > 2 * tokens("f32")


def test_waived_cases_that_met_no_server_leave_a_run_undecided():
    dead = [Case(id, Verdict.WAIVED, "candidate: nothing answers at http://127.0.0.1:1", waiver="w") for id in "ab"]
    passed = Case("c", Verdict.PASSED)
    assert [Report((passed, *cases)).status for cases in (dead[:1], dead)] == [0, 3]


def test_a_listed_option_that_both_sides_refuse_is_loud(judge, monkeypatch):
    def native(toy, body):
        if body.get("dry_multiplier"):
            raise Refusal("no DRY")
        return usual(toy, body)

    usual = Toy._native
    monkeypatch.setattr(Toy, "_native", native)
    result = judge(PARITY, "test_options.py")
    assert result.status == 3 and "dry_multiplier" in result.out and "went unjudged" in result.out


def test_failed_refuses_another_file_of_the_same_name(judge, project):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "prompts.txt").write_text("one two one two one two one")
    assert judge("--prompts=a/prompts.txt", PARITY, noise=1.0).status == 1
    assert judge("--prompts=b/prompts.txt", "--failed=out").status == 2
    assert judge("--prompts=./b/../a/prompts.txt", "--failed=out").status == 0


def test_a_run_that_is_all_waived_is_undecided(judge, project):
    Path("waivers.toml").write_text('[[waiver]]\ncases = "*"\nreason = "all"\nlink = "x"')
    result = judge(PARITY, "--waivers=waivers.toml", trouble="500")
    assert result.status == 3 and "nothing was judged that is not waived" in result.out


def test_a_listed_feature_that_both_sides_refuse_is_loud(judge, monkeypatch):
    def native(toy, body):
        if "penalties" in body["samplers"]:
            raise Refusal("no penalties")
        return usual(toy, body)

    usual = Toy._native
    monkeypatch.setattr(Toy, "_native", native)
    result = judge(PARITY, "test_penalties_count_accepted_drafts")
    assert result.status == 3 and "penalties went unjudged" in result.out


def test_the_summary_says_how_far_a_run_reached_and_what_it_assumed(project, serve):
    Path("prompts.jsonl").write_text('"one two one two one two one"\n{"nothing": 1}\n')
    urls = "--baseline", serve(dialect="text"), "--candidate", serve(dialect="text", drafts=4)
    result = project.cli("run", *urls, "--assume-speculation", "--prompts=prompts.jsonl", "--report=out", PARITY)
    assert result.status == 0 and "assumed (--assume-speculation), in 1 case: accepted drafts" in result.out
    assert "prompts left out: 1 of 2" in result.out and "device: not stated by the engine" in result.out
    reach = project.report()["summary"]["reach"]
    assert reach["longest_prompt"] > 32 and reach["longest_output"] == 16 and reach["most_at_once"] > 1
    assert f"reach: prompts of {reach['longest_prompt']} tokens, outputs of 16" in result.out


def test_a_failure_shows_text_and_settings_and_is_counted(judge, project):
    result = judge("test_penalties_count_accepted_drafts[penalty=frequency]", flaw="skips_penalty")
    (case,) = project.report()["cases"]
    lines = dict(line.split(":", 1) for line in case["finding"]["context"].splitlines())
    assert lines.keys() == {"prompt", "right", "output", "settings"} and "frequency_penalty=" in lines["settings"]
    assert lines["right"] != lines["output"] and lines["prompt"] in result.out
    assert case["tokens_compared"] and case["accepted"]


@pytest.mark.parametrize(
    ("spoil", "claim"),
    [(lambda hit: hit // 2, "shorter than without speculation"), (lambda hit: hit + 5, "longer than was cached")],
)
def test_a_wrong_hit_length_fails(judge, monkeypatch, spoil, claim):
    hit = Toy._hit
    monkeypatch.setattr(Toy, "_hit", lambda toy, *args: spoil(hit(toy, *args)) if toy.drafts else hit(toy, *args))
    assert claim in judge(HITS).out


def test_a_hit_that_lowers_acceptance_fails(judge, monkeypatch):
    native = Toy._native

    def forgetful(toy, body):
        reply = native(toy, body)
        reply["timings"]["draft_n_accepted"] = reply["timings"].get("draft_n_accepted", 0) * (not body["cache_prompt"])
        return reply

    monkeypatch.setattr(Toy, "_native", forgetful)
    assert "a hit lowers acceptance" in judge(HITS).out


@pytest.mark.parametrize("both", [{}, {"dialect": "text"}])
def test_no_sign_of_speculation_is_never_a_pass(judge, project, both):
    assert judge(PARITY, SCORES, both=both, drafts=0).status == 3
    assert "passed" not in project.verdicts().values()


def test_an_engine_that_reports_no_draft_is_believed_over_the_user(judge):
    assert judge(PARITY, STOPS, "--assume-speculation", drafts=0).status == 3


@pytest.mark.parametrize(("unsteady", "status"), [(True, 0), (False, 1)])
def test_a_position_where_the_baseline_differs_from_itself_is_noise(judge, monkeypatch, unsteady, status):
    """At one position in ten, the baseline has other scores when it decodes than when it reads a prompt."""
    native, logits, cold = Toy._native, toy_engine._logits, threading.local()

    def noting_the_route(toy, body):
        cold.reading = bool(toy.drafts) or (unsteady and not body["cache_prompt"] and body["n_predict"] == 1)
        return native(toy, body)

    def flipping(tokens, adapter):
        return logits((*tokens, 1) if cold.reading and zlib.crc32(bytes(tokens)) % 10 == 0 else tokens, adapter)

    monkeypatch.setattr(Toy, "_native", noting_the_route)
    monkeypatch.setattr(toy_engine, "_logits", flipping)
    assert judge(PARITY, "--precision=q8_0").status == status


def test_different_models_are_bad_input_and_a_broken_server_is_not(judge, project):
    refused = judge(PARITY, parameters=5)
    assert refused.status == 2 and "different models" in refused.err
    assert judge(PARITY, SCORES, trouble="html").status == 1
    assert set(project.verdicts().values()) == {"engine_error"}


def test_servers_in_turn_give_the_same_verdicts_in_few_starts(project, tmp_path):
    Path("pair.toml").write_text(
        'engine = "llamacpp"\nin_turn = true\n' + commands(candidate="drafts=4 flaw='\\\"passes_stop\\\"'")
    )
    assert project.cli("run", "--config=pair.toml", "--report=.", PARITY, STOPS, HITS, SCORES).status == 1
    verdicts = project.verdicts(".")
    assert verdicts.pop(f"{STOPS}[stop=string]") == "failed" and verdicts.pop(f"{STOPS}[stop=token]")
    assert list(verdicts.values()) == ["passed"] * 5
    assert len(pids(tmp_path, "baseline")) <= 4


def test_an_own_adapter_is_judged_by_the_same_suites(project):
    Path("pair.toml").write_text(
        "engine = 'test_clients:ToyClient'\nbaseline.args = {drafts = 0}\ncandidate.args = {drafts = 4}"
    )
    args = ("run", "--config=pair.toml", "--assume-speculation", f"{STOPS}[stop=length]")
    assert project.cli(*args).status == 0
    assert project.cli(*args, '--candidate-args={"flaw": "overruns_limit"}').status == 1


class TestRecording:
    @pytest.fixture
    def against(self, project, serve):
        recorded = project.cli("record", "--engine=llamacpp", f"--candidate={serve(drafts=4)}", "old.json")
        assert recorded.status == 0 and "accepted drafts" in recorded.out

        def run(*args, **fields):
            flags = ("--engine=llamacpp", "--recording=old.json", f"--candidate={serve(**{'drafts': 4} | fields)}")
            return project.cli("run", "--report=out", *flags, *args)

        return run

    def test_other_numerics_pass_without_the_old_engine(self, against, project):
        assert against("test_regression.py", PARITY, STOPS, HITS, "test_options.py", noise=0.001).status == 0
        assert project.cases()["test_acceptance_holds"]["evidence"]["recorded drafts compared"] > 30

    def test_another_kernel_may_move_one_position_but_not_all(self, against):
        recording = json.loads(Path("old.json").read_text())
        recording["takes"][0]["top_logprobs"][0][1][1] -= 0.15
        Path("old.json").write_text(json.dumps(recording))
        assert against(SCORES).status == 0
        assert "by more than noise on average" in against(SCORES, noise=0.015).out

    def test_a_position_whose_two_recorded_readings_differ_is_noise(self, against):
        recording = json.loads(Path("old.json").read_text())
        for key, status in (("top_logprobs", 0), ("cold_top_logprobs", 1)):
            recording["takes"][0][key][2][0][1] -= 0.6
            Path("old.json").write_text(json.dumps(recording))
            assert against(SCORES).status == status
        assert f"position {len(recording['takes'][0]['prompt']) + 2})" in against(SCORES).out

    def test_lower_acceptance_fails_alone(self, against, project):
        assert against("test_regression.py", PARITY, drafts=1).status == 1
        assert [name for name, verdict in project.verdicts().items() if verdict != "passed"] == [
            "test_acceptance_holds"
        ]

    def test_other_scores_fail_and_another_model_is_refused(self, against):
        assert "logprobs after given tokens" in against(SCORES, noise=0.2).out
        assert "the recording and the candidate are different models" in against(SCORES, parameters=5).err

    def test_a_server_that_takes_text_cannot_read_the_recorded_tokens(self, against):
        result = against("--engine=openai", PARITY, dialect="logprobs")
        assert result.status == 2 and "a recording holds token ids" in result.err

    def test_a_damaged_recording_is_refused_with_the_cause(self, against):
        whole = json.loads(Path("old.json").read_text())
        take = whole["takes"][0]
        damages = {
            "did not write this file": [],
            "it has schema 2": whole | {"schema": 2},
            "noise is missing": {key: value for key, value in whole.items() if key != "noise"},
            "noise.worst must be a finite number": whole | {"noise": whole["noise"] | {"worst": float("inf")}},
            "rows of logprobs": whole | {"takes": [take | {"tokens": take["tokens"][1:]}]},
        }
        for message, damaged in damages.items():
            Path("old.json").write_text(json.dumps(damaged))
            result = against(SCORES)
            assert result.status == 2 and message in result.err
