"""The fixtures for judging a server as its users call it: in text, long and under load."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

from specparity.engine.requests import Tokens
from specparity.engine.settings import Settings
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import Failure, Ledger, Unsupported
from specparity.harness.plugin.stash import ENVIRONMENT
from specparity.harness.workloads import Workloads, parameters
from specparity.harness.workloads.sizes import Reach

if TYPE_CHECKING:
    from specparity.harness.checks.judged_run import JudgedRun
    from specparity.harness.judging.asking import Asker
    from specparity.harness.judging.case_runner import CaseRunner


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "specparity_parameter" in metafunc.fixturenames:
        cells = [(name, sampled) for name in parameters.TRIES for sampled in (False, True)]
        cells.remove(("temperature", False))
        ids = [f"parameter={name}{',sampled=True' if sampled else ''}" for name, sampled in cells]
        metafunc.parametrize("specparity_parameter", cells, ids=ids)


@pytest.fixture(scope="session")
def specparity_asker(specparity_runner: CaseRunner) -> Asker:
    from specparity.harness.judging.asking import Asker
    from specparity.harness.judging.by_baseline import BaselineSubject

    assert isinstance(specparity_runner.subject, BaselineSubject)
    return Asker(specparity_runner.subject)


@pytest.fixture
def ask_baseline(specparity_asker: Asker) -> Callable[[Query], Answer]:
    """`ask_baseline(query)` is the `Answer` without speculation. If that is refused, the case is `unsupported`."""
    return specparity_asker.baseline


@pytest.fixture
def ask(
    specparity_asker: Asker,
    specparity_runner: CaseRunner,
    ledger: Ledger,
    run: Callable[..., JudgedRun],
    workloads: Workloads,
) -> Callable[..., list[Answer]]:
    """`ask(settings, *queries)` sends them to the candidate at once, and holds each `Answer` to the baseline's.

    Not every route reports acceptance. If none was shown, one plain request must show that the server speculates.
    """

    def asked(settings: Settings, *queries: Query) -> list[Answer]:
        try:
            answers = specparity_asker.candidate(ledger, settings, *queries)
        except Failure as failure:
            if specparity_runner.options.narrows:
                specparity_asker.explain(settings, queries, failure, specparity_runner.options)
            raise
        if not ledger.evidence[Evidence.ACCEPTED_DRAFTS]:
            run(settings, workloads.scenario(workloads.witness("witness", 1)))
        return answers

    return asked


@pytest.fixture
def parameter_tries(
    specparity_parameter: tuple[str, bool], specparity_asker: Asker, workloads: Workloads
) -> Callable[[Tokens], list[dict[str, Any]]]:
    """Makes a case of each generation parameter, greedy and sampled. Given a free answer, it lists `Query.fields`."""
    name, sampled = specparity_parameter
    specparity_asker.check_offered()
    if name not in (workloads.info.parameters or parameters.OF_OPENAI):
        raise Unsupported(f"{workloads.info.name} does not list this parameter")
    return lambda tokens: list(parameters.variants(name, parameters.Free(tokens, workloads.decode), sampled))


@pytest.fixture
def specparity_sized() -> None:
    """Marks the cases that `--quick` leaves out."""


@pytest.fixture
def reach(specparity_sized: None, specparity_runner: CaseRunner, workloads: Workloads) -> Reach:
    """A `Reach`. A case that takes it runs only on a user's servers, and not under `--quick`."""
    return Reach.of(workloads, specparity_runner.options.full)


@pytest.fixture
def note_speed_up(specparity_asker: Asker, pytestconfig: pytest.Config) -> Callable[[JudgedRun], None]:
    """`note_speed_up(run)` plays its scenario on the baseline, and puts the ratio of their speeds in the report."""

    def note(run: JudgedRun) -> None:
        if ratio := specparity_asker.speed_up(run):
            load = counted(len(run.outputs), "request")
            pytestconfig.stash[ENVIRONMENT][f"speed-up with {load} at once"] = f"{ratio:.2f}, measured once"

    return note
