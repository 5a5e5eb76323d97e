"""Whether comparing greedy tokens with and without speculation would have caught a fault."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from multiprocessing import get_context
from unittest.mock import patch

from specparity.engine.requests import Tokens
from specparity.engine.scenario import LoadAdapter, Scenario
from specparity.engine.settings import Settings
from specparity.harness.core.hardware import use_one_thread
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import EngineError, Failure
from specparity.harness.drivers.reference.driver import BUNDLED_ADAPTERS
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.harness.faults.definition import BrokenWrapper
from specparity.harness.faults.planting import planted
from specparity.harness.plugin.runner import Job, execute

_Played = tuple[Settings, Scenario]


def speculative_runs(job: Job) -> list[_Played]:
    """The runs with a drafter that the cases play, taken without a fault, which would end a case early."""
    plays: dict[_Played, None] = {}
    play = RanksDriver.run

    def noting(driver: RanksDriver, settings: Settings, scenario: Scenario) -> Run:
        """Runs that are refused, or that need a case's own files, cannot be played again."""
        run = play(driver, settings, scenario)
        sources = {event.source for event in scenario.events if isinstance(event, LoadAdapter)}
        if settings.drafter and driver.model is None and sources <= set(BUNDLED_ADAPTERS):
            plays[settings, scenario] = None
        return run

    with patch.object(RanksDriver, "run", noting):
        execute(replace(job, workers=0))
    return list(plays)


def _greedy_tokens(driver: RanksDriver, settings: Settings, scenario: Scenario) -> dict[str, Tokens] | None:
    """The greedy outputs, or None if the engine broke. Aborted ones are left out, as their length varies."""
    try:
        outputs = driver.run(settings, scenario).outputs
    except BrokenWrapper:
        raise
    except (EngineError, Failure):  # Ranks that disagree give no output either.
        return None
    greedy = (request.id for request in scenario.requests if request.sampling.greedy)
    return {id: outputs[id].tokens for id in greedy if outputs[id].finish_reason != "abort"}


def _differ(one: dict[str, Tokens] | None, other: dict[str, Tokens] | None) -> bool:
    if one is None or other is None:
        return one is not other
    return any(one[id] != other[id] for id in one.keys() & other.keys())


def tokens_differ(runs: Sequence[_Played], name: str) -> bool:
    """Whether greedy tokens differ with and without speculation, when both runs have the fault."""
    with closing(RanksDriver(faults=(name,))) as driver, planted([name]):
        tokens = cache(partial(_greedy_tokens, driver))
        return any(
            _differ(tokens(settings, scenario), tokens(replace(settings.as_chain(), drafter=None), scenario))
            for settings, scenario in runs
        )


def token_equality_alone(job: Job, names: Sequence[str]) -> Iterator[bool]:
    """`tokens_differ` for each fault. With workers each gets a process, since a crash can ruin a CUDA context."""
    measure = partial(tokens_differ, speculative_runs(job))
    if not job.workers:
        yield from map(measure, names)
        return
    with ProcessPoolExecutor(job.workers, get_context("spawn"), use_one_thread, max_tasks_per_child=1) as pool:
        yield from pool.map(measure, names)
