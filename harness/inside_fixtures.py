"""Fixtures of the cases about what the reference engine loads and accepts, which exist only on the bundled models."""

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
from specparity.harness.evidence import Evidence
from specparity.harness.stash import OPTIONS
from specparity.harness.verdicts import Failure, Finding, Ledger, Phase

if TYPE_CHECKING:
    from specparity.harness.bench import Bench
    from specparity.harness.checks.inquiry import Inquiry


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    options = config.stash[OPTIONS]
    if options.outside or options.model:
        items[:] = [item for item in items if "specparity_cpu_bench" not in getattr(item, "fixturenames", ())]


@pytest.fixture(scope="session")
def specparity_cpu_bench(specparity_bench: Bench) -> Callable[[Path | None, Path | None], Bench]:
    """It follows the run's own bench, which has planted the faults in this process."""
    from specparity.harness.bench import Bench
    from specparity.harness.inside import ReferenceSubject

    @lru_cache(1)
    def bench(model: Path | None, draft: Path | None) -> Bench:
        options = replace(specparity_bench.options, device="cpu", dtype="float64", backend=None, attention=None)
        options = replace(options, model=str(model) if model else None, draft=str(draft) if draft else None)
        subject = ReferenceSubject(replace(options, faults=()))
        subject.adapter.faults = options.faults
        return Bench(subject, options)

    return bench


@pytest.fixture
def serve(specparity_cpu_bench: Callable[[Path | None, Path | None], Bench], ledger: Ledger) -> Callable[..., Inquiry]:
    """`serve(scenario, model, draft, **settings)` is `run` on these folders.

    The host decides what is loaded and accepted, so it computes on the CPU in float64 whatever the run's device.
    """

    def run(scenario: Scenario, model: Path | None = None, draft: Path | None = None, **settings: Any) -> Inquiry:
        bench = specparity_cpu_bench(model, draft)
        with closing(bench.subject.adapter):
            return bench.candidate(ledger, replace(bench.subject.settings, **settings), scenario)

    return run


@pytest.fixture
def edited(tmp_path: Path) -> Callable[..., Path]:
    """`edited(name, tensors, **config)` is a changed copy of a bundled checkpoint."""
    from specparity.harness.edited import edited_copy

    return partial(edited_copy, tmp_path)


@pytest.fixture
def refused(specparity_cpu_bench: object, ledger: Ledger) -> Callable[[str], AbstractContextManager[None]]:
    """`with refused(cause)` wants its block to be refused in one line that holds these words."""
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
