"""`explore`, `replay` and `--narrow` on the reference engine."""

import shlex
from dataclasses import fields
from itertools import cycle, product
from pathlib import Path

import pytest

from specparity.engine.engine import Engine
from specparity.engine.errors import insist
from specparity.engine.limits import Limits
from specparity.harness import LoadAdapter, Request, Scenario, Settings, Submit
from specparity.harness.commands.explore import behaviours
from specparity.harness.commands.explore.explorer import Steering
from specparity.harness.commands.explore.settings import least_pool
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Crash, Finding, Phase
from specparity.harness.drivers.reference.driver import fitted
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.judging.trial import Trial, load_trial, save_trial
from specparity.harness.oracle import Oracle

REPLAYS = Path(__file__).with_name("replays")
PLAIN = Trial(Settings(), Scenario.together(Request("a", (5, 9), 3)))
FOREVER = 1e9
UNTIMED = (f"--minutes={FOREVER}", "--scenarios=50", f"--shrink={FOREVER}")
NOT_VARIED = {"device", "dtype", "attention"}


def generated(seed, count):
    steering = Steering(reference_subject(Options()), seed)
    return [steering.next_trial() for _ in range(count)]


@pytest.fixture
def quick_oracle(monkeypatch):
    monkeypatch.setattr(Oracle, "generate", lambda oracle, request, adapter: (40,) * request.max_new_tokens)


def test_generated_trials_fit_the_engine_and_vary_everything(quick_oracle, tmp_path):
    found = generated(0, 150)
    for trial in found:
        limits = Limits.of(fitted(trial.settings, trial.scenario, 4096), 4096)
        for request in trial.scenario.requests:
            longest = min(len(request.prompt) + request.max_new_tokens, limits.max_len)
            assert len(request.prompt) < longest <= limits.pool_pages * limits.page_size - limits.overshoot
    assert all(load_trial(save_trial(trial, "", tmp_path)) == trial for trial in found[::20])

    def constant(kind, records):
        return {field.name for field in fields(kind) if len({getattr(one, field.name) for one in records}) == 1}

    assert constant(Settings, [trial.settings for trial in found]) <= NOT_VARIED
    assert constant(Request, [one for trial in found for one in trial.scenario.requests]) == {"options"}
    assert len({type(event) for trial in found for event in trial.scenario.events}) == 6


def test_the_least_pool_is_what_the_engine_asks_for():
    for steps, topk, overlap in product((1, 2, 5), (1, 2, 8), (False, True)):
        for nodes in (None, steps + 1):
            settings = Settings(num_steps=steps, topk=topk, num_draft_tokens=nodes, overlap=overlap)
            assert least_pool(settings, 10) == 10 + Limits.of(settings, 10).overshoot


def test_the_seed_decides_the_trials(quick_oracle):
    assert generated(1, 6) == generated(1, 6) != generated(2, 6)


def test_a_history_is_read_from_the_run_and_steers_what_follows(quick_oracle):
    subject = reference_subject(Options())
    steering, requests = Steering(subject, 0), (Request(f"r{n}", (5, 9, n), 16, ignore_eos=True) for n in range(3))
    trial = Trial(Settings(max_total_tokens=32, chunk_size=2, prefix_cache=False), Scenario.together(*requests))
    reached = steering.note(trial, trial.examine(CaseRunner(subject).judged))
    assert ("read its output again in chunks", "a head that reads hidden states", "chunks") in reached
    assert not any(history.startswith("hit") for history, *_ in reached)
    again = [one.settings for one in (steering.next_trial() for _ in range(20)) if one.scenario == trial.scenario]
    assert again and all(one.max_total_tokens for one in again)
    assert all(behaviours.combined(one, [frozenset({"resumed"})]) - reached for one in again)


def test_exploring_from_outside(project):
    found = project.cli("explore", *UNTIMED, "--observe=outputs", "--shrink=0", "--fault=draft-positions-one-high")
    assert found.status == 1 and "the accepted drafts are not the oracle's" in found.out
    assert project.cli(*shlex.split(found.out.partition("reproduce: ")[2].partition("\n")[0])[1:]).status == 1


def test_a_clean_run_says_what_it_did_and_leaves_nothing(project):
    result = project.cli("explore", "--minutes=1e-9")
    assert result.status == 0 and "1 scenario in" in result.out and "never exercised: " in result.out
    assert list(project.root.iterdir()) == []


def test_a_fault_is_found_shrunk_and_replayed(project):
    found = project.cli("explore", *UNTIMED, "--out=my finds", "--fault=draft-never-committed-plain")
    assert found.status == 1
    assert "narrowed: needs prefix_cache, speculation and one request (" in found.out
    (path,) = Path("my finds").iterdir()
    command = shlex.split(found.out.partition("reproduce: ")[2].partition("\n")[0])
    assert project.cli(*command[1:], "--report=out").status == 1
    assert project.report()["cases"][0]["finding"]["phase"] == "cache reuse"
    assert project.cli("replay", path).status == 0


def test_crashes_in_two_places_are_two_causes(project, monkeypatch):
    def crashes(adapter, settings, scenario):
        place = next(places)
        raise Crash(place, Finding(Phase.VERIFY, f"the engine crashed with IndexError in {place}")) from IndexError()

    places = cycle(("here", "there"))
    monkeypatch.setattr(RanksDriver, "run", crashes)
    result = project.cli("explore", f"--minutes={FOREVER}", "--scenarios=4", "--shrink=0", "--keep-going", "--out=out")
    assert result.status == 1 and result.out.count("failed in 2 scenarios: verify: the engine crashed") == 2
    assert len(list(Path("out").iterdir())) == 2


def test_a_refusal_of_a_valid_scenario_is_a_failure(project, monkeypatch):
    submit = Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda self, one: insist(one.id != "r1", "too full") or submit(self, one))
    result = project.cli("explore", *UNTIMED, "--out=out")
    assert result.status == 1 and "the engine refused a valid scenario: too full" in result.out
    assert len(list(Path("out").iterdir())) == 1


@pytest.mark.parametrize(
    "flag", ["--minutes=0", "--minutes=nan", "--fault=none", "--attention=no:such", "--out=file/x"]
)
def test_bad_flags_are_refused_before_the_search(project, flag):
    Path("file").touch()
    result = project.cli("explore", flag)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


def test_a_bad_file_does_not_stop_the_others(project):
    request = Request("a", (5,), 1, "x")
    for trial in (
        PLAIN,
        Trial(Settings(), Scenario.together(Request("a", (999,), 1))),
        Trial(Settings(), Scenario((LoadAdapter("x", "lora_c"), Submit(request)))),
    ):
        save_trial(trial, "", Path("cases"))
    result = project.cli("replay", "cases", "missing.json", "--report=out")
    assert result.status == 2 and project.report()["summary"]["verdicts"] == {"passed": 1}
    assert result.err.count("\n") == 3
    assert all(cause in result.err for cause in ("outside the vocabulary", "is not one of lora_a", "No such file"))


def test_a_file_from_a_gpu_runs_here_on_request(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    path = save_trial(Trial(Settings(device="cuda", dtype="float16", backend="triton"), PLAIN.scenario), "", Path())
    result = project.cli("replay", path)
    assert result.status == 3 and "--device cpu replays it here" in result.out
    assert project.cli("replay", path, "--device=cpu").status == 0


def test_run_narrows_a_failing_case(project, monkeypatch):
    monkeypatch.setattr("specparity.harness.judging.narrowing.SECONDS", FOREVER)
    project.suite(
        "own",
        """
        from specparity.harness import Request, Scenario, Settings

        def test_it(run):
            requests = (Request(f"r{n}", (5, 9, n), 4) for n in range(3))
            run(Settings(topk=2, overlap=True, chunk_size=2), Scenario.together(*requests))
        """,
    )
    result = project.run("--narrow-to=small", "--fault=draft-never-committed-overlap")
    assert result.status == 1 and "narrowed: needs overlap, prefix_cache, speculation and one request" in result.out
    command = shlex.split(result.out.partition("replay the narrowed failure: ")[2].partition("\n")[0])
    again = project.cli(*command[1:], "--narrow")
    assert again.status == 1 and "narrowed: needs overlap, prefix_cache, speculation and one request" in again.out


def test_saved_failures_stay_fixed(project):
    result = project.cli("replay", REPLAYS)
    assert result.status == 0, result.out + result.err
