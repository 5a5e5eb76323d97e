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
from specparity.harness.cells import settable_axes
from specparity.harness.evidence import Evidence
from specparity.harness.stash import OPTIONS
from specparity.harness.verdicts import Failure, Finding, Ledger, Phase

if TYPE_CHECKING:
    from specparity.harness.checks.inquiry import Inquiry
    from specparity.harness.examiner import Examiner


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    options = config.stash[OPTIONS]
    if options.from_outside or options.model:
        items[:] = [item for item in items if "specparity_cpu_examiner" not in getattr(item, "fixturenames", ())]
    if options.outside or options.model:
        items[:] = [item for item in items if "specparity_replayed" not in getattr(item, "fixturenames", ())]


@pytest.fixture(scope="session")
def specparity_cpu_examiner(specparity_examiner: Examiner) -> Callable[[Path | None, Path | None], Examiner]:
    """It follows the run's own examiner, which has planted the faults in this process."""
    from specparity.harness.examiner import Examiner
    from specparity.harness.inside import ReferenceSubject

    @lru_cache(1)
    def examiner(model: Path | None, draft: Path | None) -> Examiner:
        options = replace(specparity_examiner.options, device="cpu", dtype="float64", backend=None, attention=None)
        options = replace(options, model=str(model) if model else None, draft=str(draft) if draft else None)
        subject = ReferenceSubject(replace(options, faults=()))
        subject.adapter.faults = options.faults
        return Examiner(subject, options)

    return examiner


@pytest.fixture
def serve(
    specparity_cpu_examiner: Callable[[Path | None, Path | None], Examiner], ledger: Ledger
) -> Callable[..., Inquiry]:
    """`serve(scenario, model, draft, **settings)` is `run` on these folders.

    The host decides what is loaded and accepted, so it computes on the CPU in float64 whatever the run's device.
    """

    def run(scenario: Scenario, model: Path | None = None, draft: Path | None = None, **settings: Any) -> Inquiry:
        examiner = specparity_cpu_examiner(model, draft)
        with closing(examiner.subject.adapter):
            return examiner.candidate(ledger, replace(examiner.subject.settings, **settings), scenario)

    return run


@pytest.fixture
def edited(tmp_path: Path) -> Callable[..., Path]:
    """`edited(name, tensors, **config)` is a changed copy of a bundled checkpoint."""
    from specparity.harness.edited import edited_copy

    return partial(edited_copy, tmp_path)


@pytest.fixture
def refused(specparity_cpu_examiner: object, ledger: Ledger) -> Callable[[str], AbstractContextManager[None]]:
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


@pytest.fixture
def specparity_replayed(specparity_examiner: Examiner, ledger: Ledger) -> Callable[[Path], Inquiry]:
    from specparity.harness.exploring import files
    from specparity.harness.exploring.trials import compare_with_bare

    def play(path: Path) -> Inquiry:
        trial, usual = files.load(path), specparity_examiner.subject.settings
        settings = replace(trial.settings, device=usual.device, dtype=usual.dtype, attention=usual.attention)
        if "backend" not in settable_axes(specparity_examiner.options):
            settings = replace(settings, backend=usual.backend)
        if settings.num_ranks > 1 and settings.device != "cpu":
            settings = replace(settings, graphs=False)
        run = specparity_examiner.candidate(ledger, settings, trial.scenario)
        compare_with_bare(run, specparity_examiner.judged)
        return run

    return play


@pytest.fixture
def replayed(specparity_replayed: Callable[[Path], Inquiry]) -> Callable[[Path], Inquiry]:
    """`replayed(path)` is `run` on a replay file, with the run's device and precision."""
    return specparity_replayed
