"""The suites' fixtures, as a pytest plugin. Collecting cases imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from specparity.engine.errors import InputError
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.clients.registry import find_client
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.features import Feature, check_offered
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import TakesTurns
from specparity.harness.core.verdicts import Failure, Finding, Ledger, Phase, Unsupported
from specparity.harness.drivers.served.config import load_config
from specparity.harness.plugin.cells import DEFAULTS, Cell, cell_id, settable_axes
from specparity.harness.plugin.stash import ENVIRONMENT, LEDGER, MARK, NEXT_TURN, OPTIONS
from specparity.harness.workloads import Workloads

if TYPE_CHECKING:
    from syrupy.assertion import SnapshotAssertion

    from specparity.harness.checks.judged_run import JudgedRun
    from specparity.harness.judging.case_runner import CaseRunner
    from specparity.harness.judging.regression import Recorded, WholeRun

pytest_plugins = ["specparity.harness.plugin.serving"]


def _option_names(options: Options) -> tuple[str, ...]:
    return (
        find_client(load_config(options).engine).option_names
        if options.outside and not load_config(options).options.oracle
        else ()
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes a case of each cell of a test's matrix, and of each option of the engine's that it asks for."""
    options, mark = metafunc.config.stash[OPTIONS], metafunc.definition.get_closest_marker(MARK)
    if "engine_option" in metafunc.fixturenames and (names := _option_names(options)):
        metafunc.parametrize("engine_option", names, ids=[f"option={name}" for name in names], indirect=True)
    if mark is None or not mark.args or not mark.args[0].axes:
        return
    cells = mark.args[0].cells(options, settable_axes(options))
    own = [name for name in mark.args[0].axes if name not in DEFAULTS]
    names = ("specparity_cell", *own) if "specparity_cell" in metafunc.fixturenames else tuple(own)
    rows = [[{**cell, "specparity_cell": cell}[name] for name in names] for cell in cells]
    metafunc.parametrize(names, rows, ids=list(map(cell_id, cells)))


def _our_fixtures(item: pytest.Item) -> set[str]:
    """The item's fixtures, without a project's own that share a name with ours: those lack the one ours build on."""
    names = set(getattr(item, "fixturenames", ()))
    bases = {"recording": "scored_outputs"}
    return {name for name in names if bases.get(name, "specparity_runner") in names}


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Drops the cases whose fixtures mean nothing for what is judged, such as `recording` without a recording."""
    options = config.stash[OPTIONS]
    if not items:
        return
    servers = load_config(options) if options.outside else None
    paired = servers and not servers.by_oracle
    present = {
        "specparity_cpu_runner": not (options.from_outside or options.model),
        "specparity_replayed": not (options.outside or options.model),
        "engine_option": _option_names(options),
        "scored_outputs": paired,
        "whole_run": paired,
        "specparity_asker": paired,
        "specparity_sized": servers and not (servers.bundled or options.quick),
        "recording": servers and servers.options.recording,
    }
    absent = {name for name, there in present.items() if not there}
    items[:] = [item for item in items if not absent & _our_fixtures(item)]


@pytest.fixture
def specparity_cell() -> Cell:
    return {}


@pytest.fixture(scope="session")
def specparity_runner(pytestconfig: pytest.Config) -> Iterator[CaseRunner]:
    from specparity.harness.judging.case_runner import CaseRunner
    from specparity.harness.judging.open import open_subject

    options = pytestconfig.stash[OPTIONS]
    subject = open_subject(options)
    try:
        pytestconfig.stash[ENVIRONMENT].update(subject.environment())
        if isinstance(subject.driver, TakesTurns):
            pytestconfig.stash[NEXT_TURN] = subject.driver.next_turn
        yield CaseRunner(subject, options)
        pytestconfig.stash[ENVIRONMENT].update(subject.environment())  # Servers may have started since.
    finally:
        subject.close()


@pytest.fixture
def ledger(request: pytest.FixtureRequest) -> Ledger:
    """The case's `Ledger`, whose `evidence` counts what all its runs have exercised."""
    request.node.stash[LEDGER] = ledger = Ledger()
    return ledger


@pytest.fixture
def settings(specparity_runner: CaseRunner, specparity_cell: Cell) -> Settings:
    """The case's `Settings`: the engine's usual ones, with the values that `matrix` chose for this case."""
    axes = {name: value for name, value in specparity_cell.items() if name in DEFAULTS}
    info, options = specparity_runner.subject.driver.describe(), specparity_runner.options
    if axes.get("drafter") == DEFAULTS["drafter"] and options.config and load_config(options).family:
        del axes["drafter"]  # The case's id names no drafter, and a family has no EAGLE head.
    if axes.get("topk", 1) > 1 and not options.outside:
        check_offered(info, [Feature.TREES])
    return replace(specparity_runner.subject.settings, **axes)


@pytest.fixture
def run(request: pytest.FixtureRequest, specparity_runner: CaseRunner, ledger: Ledger) -> Callable[..., JudgedRun]:
    """`run(settings, scenario)` plays a scenario from cold caches, checks it, and returns a `JudgedRun`.

    Every token, stop, logprob and accepted count is checked, so a test needs no assertion to fail on a wrong one. With
    a drafter, some draft must be accepted by the end of the case.
    """
    if isinstance(specparity_runner.subject.driver, TakesTurns):
        specparity_runner.subject.driver.begin_case(request.node.nodeid)
    return partial(specparity_runner.candidate, ledger)


@pytest.fixture
def baseline(specparity_runner: CaseRunner, run: object, ledger: Ledger) -> Callable[[Settings, Scenario], JudgedRun]:
    """`baseline(settings, scenario)` is `run` for a run to compare with. Cases share it, and it adds no evidence."""
    return partial(specparity_runner.baseline, ledger)


@pytest.fixture
def workloads(specparity_runner: CaseRunner, settings: Settings) -> Workloads:
    """A `Workloads`, which builds scenarios from prompts that suit the model."""
    subject = specparity_runner.subject
    return Workloads(subject.prompts, subject.driver.describe(), subject.decode, settings.drafter)


@pytest.fixture
def specparity_no_engine(pytestconfig: pytest.Config) -> None:
    """For a case that tests a part of specparity itself, which must not pass for another engine."""
    if pytestconfig.stash[OPTIONS].from_outside:
        raise Unsupported("the engine that is judged takes no part in this case")


@pytest.fixture
def oracle_golden(specparity_no_engine: None, specparity_runner: CaseRunner) -> Callable[[str], dict[str, Any]]:
    """`oracle_golden(name)` computes one of `GOLDENS` afresh with the oracle."""
    from specparity.harness.checks.goldens import writing

    return partial(writing.oracle_golden, specparity_runner.subject)


@pytest.fixture
def stored_golden(snapshot: SnapshotAssertion) -> Callable[[str], SnapshotAssertion]:
    """`stored_golden(name)` is that golden's stored snapshot, to compare with by `==`."""
    from specparity.harness.checks.goldens.writing import stored

    return partial(stored, snapshot)


@pytest.fixture
def assert_attention(specparity_no_engine: None, ledger: Ledger) -> Callable[..., None]:
    """`assert_attention(settings, kind, window, padding)` compares the attention kernel with float64 answers."""

    def check(*problem: Any) -> None:
        from specparity.harness.drivers.reference import attention

        attention.assert_attention(ledger, *problem)

    return check


@pytest.fixture
def require(ledger: Ledger) -> Callable[..., None]:
    """`require(*evidence)` names each `Evidence` that the case must see by its end, or be `not_exercised`."""
    return lambda *evidence: ledger.required.extend(evidence)


@pytest.fixture
def needs(specparity_runner: CaseRunner, ledger: Ledger) -> Callable[..., None]:
    """`needs(*features)` makes the case `unsupported` on an engine that lacks one of them."""

    def check(*features: Feature) -> None:
        check_offered(specparity_runner.subject.driver.describe(), features)

    return check


@pytest.fixture(scope="session")
def specparity_cpu_runner(specparity_runner: CaseRunner) -> Callable[[Path | None, Path | None], CaseRunner]:
    """Makes a float64 CPU runner for given folders. It depends on `specparity_runner`, which plants the faults."""
    from specparity.harness.judging.by_oracle import reference_subject
    from specparity.harness.judging.case_runner import CaseRunner

    @lru_cache(1)
    def runner(model: Path | None, draft: Path | None) -> CaseRunner:
        options = replace(specparity_runner.options, device="cpu", dtype="float64", backend=None, attention=None)
        options = replace(options, model=str(model) if model else None, draft=str(draft) if draft else None)
        return CaseRunner(reference_subject(options, already_planted=True), options)

    return runner


@pytest.fixture
def serve(
    specparity_cpu_runner: Callable[[Path | None, Path | None], CaseRunner], ledger: Ledger
) -> Callable[..., JudgedRun]:
    """`serve(scenario, model, draft, **settings)` is `run` on the reference engine with these checkpoint folders.

    It is for tests of what is loaded or refused, so it always runs on the CPU, by default in float64.
    """

    def run(scenario: Scenario, model: Path | None = None, draft: Path | None = None, **settings: Any) -> JudgedRun:
        runner = specparity_cpu_runner(model, draft)
        with closing(runner.subject.driver):
            return runner.candidate(ledger, replace(runner.subject.settings, **settings), scenario)

    return run


@pytest.fixture
def edited(tmp_path: Path) -> Callable[..., Path]:
    """`edited(name, tensors, **config)` copies a bundled model, with `tensors(weights)` and these config entries."""
    from specparity.harness.drivers.folders import edited_copy

    return partial(edited_copy, tmp_path)


@pytest.fixture
def refused(specparity_cpu_runner: object, ledger: Ledger) -> Callable[[str], AbstractContextManager[None]]:
    """`with refused(cause):` expects the reference engine to refuse the block, in one line that holds `cause`."""
    ledger.required.append(Evidence.REFUSALS)

    @contextmanager
    def block(cause: str) -> Iterator[None]:
        required = list(ledger.required)
        try:
            yield
        except InputError as error:
            ledger.required = required  # a run that never started owes no evidence
            if cause not in str(error) or "\n" in str(error):
                claim = "a refusal does not name its cause in one line"
                raise Failure(Finding(Phase.ACCOUNTING, claim, expected=cause, actual=str(error))) from None
            ledger.evidence[Evidence.REFUSALS] += 1
        else:
            raise Failure(Finding(Phase.ACCOUNTING, "impossible input was accepted", expected=cause))

    return block


@pytest.fixture
def specparity_replayed(specparity_runner: CaseRunner, ledger: Ledger) -> Callable[[Path], JudgedRun]:
    from specparity.harness.judging.trial import compare_with_bare, load_trial

    def play(path: Path) -> JudgedRun:
        trial, usual = load_trial(path), specparity_runner.subject.settings
        settings = replace(trial.settings, device=usual.device, dtype=usual.dtype, attention=usual.attention)
        if "backend" not in settable_axes(specparity_runner.options):
            settings = replace(settings, backend=usual.backend)
        if settings.num_ranks > 1 and settings.device != "cpu":
            settings = replace(settings, graphs=False)
        run = specparity_runner.candidate(ledger, settings, trial.scenario)
        compare_with_bare(run, specparity_runner.judged)
        return run

    return play


@pytest.fixture
def replayed(specparity_replayed: Callable[[Path], JudgedRun]) -> Callable[[Path], JudgedRun]:
    """`replayed(path)` is `run` on a replay file, with the run's device and precision."""
    return specparity_replayed


@pytest.fixture
def engine_option(request: pytest.FixtureRequest, specparity_runner: CaseRunner) -> tuple[str, str]:
    """One pair for `Request.options`. The test gets a case for each of `Client.option_names`."""
    info = specparity_runner.subject.driver.describe()
    if request.param not in info.options:
        raise Unsupported(f"{info.name} {info.version} does not offer {request.param} for this model")
    return request.param, info.options[request.param]


@pytest.fixture
def scored_outputs(specparity_runner: CaseRunner, ledger: Ledger) -> Recorded:
    """Outputs that the baseline or the recording has scored. `assert_same_scores()` has the candidate score them."""
    from specparity.harness.judging.by_baseline import BaselineSubject
    from specparity.harness.judging.regression import Recorded

    assert isinstance(specparity_runner.subject, BaselineSubject)
    return Recorded(specparity_runner.subject, ledger)


@pytest.fixture
def recording(scored_outputs: Recorded) -> Recorded:
    """`scored_outputs` for cases that need `--recording`, with `scenarios` and `assert_acceptance_held(outputs)`."""
    return scored_outputs


@pytest.fixture
def whole_run(specparity_runner: CaseRunner, ledger: Ledger) -> WholeRun:
    """Against a baseline: `assert_regret_is_noise()` judges the greedy tokens of all the case's runs together."""
    from specparity.harness.judging.regression import WholeRun

    return WholeRun(specparity_runner.subject, ledger)
