"""The suites' fixtures, as a pytest plugin. Collecting cases imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.protocol import Feature
from specparity.harness.cells import DEFAULTS, cell_id, settable_axes
from specparity.harness.covering import Cell
from specparity.harness.requirements import check_offered
from specparity.harness.stash import ENVIRONMENT, LEDGER, MARK, NEXT_TURN, OPTIONS
from specparity.harness.verdicts import Ledger, Unsupported
from specparity.harness.workloads import Workloads

if TYPE_CHECKING:
    from syrupy.assertion import SnapshotAssertion

    from specparity.harness.checks.inquiry import Inquiry
    from specparity.harness.examiner import Examiner

pytest_plugins = ("specparity.harness.inside_fixtures", "specparity.harness.outside.fixtures")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker(MARK)
    if mark is None or not mark.args or not mark.args[0].axes:
        return
    options = metafunc.config.stash[OPTIONS]
    cells = mark.args[0].cells(options, settable_axes(options))
    own = [name for name in mark.args[0].axes if name not in DEFAULTS]
    with_cell = "specparity_cell" in metafunc.fixturenames
    rows = [[cell] * with_cell + [cell[name] for name in own] for cell in cells]
    metafunc.parametrize(["specparity_cell"] * with_cell + own, rows, ids=list(map(cell_id, cells)))


@pytest.fixture
def specparity_cell() -> Cell:
    return {}


@pytest.fixture(scope="session")
def specparity_examiner(pytestconfig: pytest.Config) -> Iterator[Examiner]:
    from specparity.harness.examiner import Examiner
    from specparity.harness.opening import open_subject
    from specparity.harness.outside import Turns

    options = pytestconfig.stash[OPTIONS]
    subject = open_subject(options)
    try:
        pytestconfig.stash[ENVIRONMENT].update(subject.environment())
        if isinstance(subject, Turns):
            pytestconfig.stash[NEXT_TURN] = subject.next_turn
        yield Examiner(subject, options)
        pytestconfig.stash[ENVIRONMENT].update(subject.environment())  # Servers may have started since.
    finally:
        subject.close()


@pytest.fixture
def ledger(request: pytest.FixtureRequest) -> Ledger:
    request.node.stash[LEDGER] = ledger = Ledger()
    return ledger


@pytest.fixture
def settings(specparity_examiner: Examiner, specparity_cell: Cell) -> Settings:
    """The engine's settings in this cell of the matrix."""
    axes = {name: value for name, value in specparity_cell.items() if name in DEFAULTS}
    info = specparity_examiner.subject.adapter.describe()
    if axes.get("topk", 1) > 1 and not specparity_examiner.options.outside:
        check_offered(info, [Feature.TREES])
    return replace(specparity_examiner.subject.settings, **axes)


@pytest.fixture
def run(request: pytest.FixtureRequest, specparity_examiner: Examiner, ledger: Ledger) -> Callable[..., Inquiry]:
    """`run(settings, scenario)` plays a scenario and holds it to every check."""
    from specparity.harness.outside import Turns

    if isinstance(specparity_examiner.subject, Turns):
        specparity_examiner.subject.begin_case(request.node.nodeid)
    return partial(specparity_examiner.candidate, ledger)


@pytest.fixture
def baseline(specparity_examiner: Examiner, run: object, ledger: Ledger) -> Callable[[Settings, Scenario], Inquiry]:
    """Like `run`, for a run to compare with: it is shared between cases and counts as no evidence."""
    return partial(specparity_examiner.baseline, ledger)


@pytest.fixture
def workloads(specparity_examiner: Examiner, settings: Settings) -> Workloads:
    subject = specparity_examiner.subject
    return Workloads(subject.prompts, subject.adapter.describe(), subject.decode, settings.drafter)


@pytest.fixture
def specparity_no_engine(pytestconfig: pytest.Config) -> None:
    """For a case that tests a part of specparity itself, which must not pass for another engine."""
    if pytestconfig.stash[OPTIONS].from_outside:
        raise Unsupported("the engine that is judged takes no part in this case")


@pytest.fixture
def oracle_golden(specparity_no_engine: None, specparity_examiner: Examiner) -> Callable[[str], dict[str, Any]]:
    """What the oracle says today about the golden of that name."""
    from specparity.harness.goldens import writing

    return partial(writing.oracle_golden, specparity_examiner.subject)


@pytest.fixture
def stored_golden(snapshot: SnapshotAssertion) -> Callable[[str], SnapshotAssertion]:
    from specparity.harness.goldens.snapshots import stored

    return partial(stored, snapshot)


@pytest.fixture
def assert_attention(specparity_no_engine: None, ledger: Ledger) -> Callable[..., None]:
    def check(*problem: Any) -> None:
        from specparity.harness.adapters import reference_attention

        reference_attention.assert_attention(ledger, *problem)

    return check


@pytest.fixture
def require(ledger: Ledger) -> Callable[..., None]:
    """`require(*evidence)` names what must have happened by the end of the case."""
    return lambda *evidence: ledger.required.extend(evidence)


@pytest.fixture
def needs(specparity_examiner: Examiner, ledger: Ledger) -> Callable[..., None]:
    """`needs(*features)` makes the case `unsupported` on an engine that lacks one."""

    def check(*features: Feature) -> None:
        check_offered(specparity_examiner.subject.adapter.describe(), features)

    return check
