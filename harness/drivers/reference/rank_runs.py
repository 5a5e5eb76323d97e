"""One rank's run: what it is told, and what it answers."""

import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from multiprocessing.process import BaseProcess
from pathlib import Path
from threading import Thread
from typing import TextIO

from specparity.engine.errors import InputError
from specparity.engine.ranks.collectives import OutOfStep
from specparity.engine.ranks.several import SeveralRanks
from specparity.engine.ranks.transport import PeerLost, Transport
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import Trace
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Crash, Finding
from specparity.harness.drivers.reference.driver import ReferenceDriver

GRACE_SECONDS = 2
"""A rank that is to end gets this long."""


@dataclass(frozen=True)
class Order:
    model: Path | None
    draft: Path | None
    faults: tuple[str, ...]
    settings: Settings
    scenario: Scenario
    """The part that goes to the rank's replica."""
    step_limit: int


class RankStatus(IntEnum):
    """How a rank's run ended. The lowest status among the ranks is the root cause, and is the one reported."""

    BAD_INPUT = 0
    CRASHED = 1
    DIED = 2
    HUNG = 3
    OUT_OF_STEP = 4
    LEFT_WAITING = 5
    DONE = 6


@dataclass(frozen=True)
class Reply:
    status: RankStatus
    reason: str = ""
    log: Trace = field(default_factory=Trace)
    """The rank's collectives and accepted counts, as far as it came."""
    run: Run | None = None
    crash: Finding | None = None


def hung(seconds: float) -> Reply:
    return Reply(RankStatus.HUNG, f"the engine hung: no answer after {seconds:.0f} s (--timeout)")


def join_all(ranks: Iterable[Thread | BaseProcess], seconds: float) -> None:
    """Waits at most `seconds` for all of them together."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))


def _status(error: Exception) -> RankStatus:
    if isinstance(error, InputError):
        return RankStatus.BAD_INPUT
    cause = error.__cause__ or error
    if isinstance(cause, OutOfStep):
        return RankStatus.OUT_OF_STEP
    return RankStatus.LEFT_WAITING if isinstance(cause, PeerLost) else RankStatus.CRASHED


def play(driver: ReferenceDriver, order: Order, transport: Transport, log: TextIO) -> Reply:
    ranks = SeveralRanks(order.settings, driver.models(order.settings)[0], transport)
    try:
        run = driver.run_rank(order.settings, order.scenario, order.step_limit, ranks)
        ranks.finish()
        return Reply(RankStatus.DONE, log=Trace(ranks.world.log), run=run)
    except Exception as error:
        traceback.print_exc(file=log)
        finding = error.finding if isinstance(error, Crash) else None
        return Reply(_status(error), str(error), Trace(ranks.world.log), crash=finding)
    finally:
        transport.close()
