"""What a rank's process does: it plays one order after another, each in process groups of its own."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from enum import IntEnum
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from specparity.engine.errors import InputError
from specparity.engine.ranks.collectives import OutOfStep, PeerLost
from specparity.engine.ranks.several import SeveralRanks
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import Trace
from specparity.harness.adapters.protocol import Run
from specparity.harness.adapters.reference import ReferenceAdapter
from specparity.harness.faults.planting import planted
from specparity.harness.verdicts import Crash, Finding


@dataclass(frozen=True)
class Order:
    model: Path | None
    draft: Path | None
    faults: tuple[str, ...]
    settings: Settings
    scenario: Scenario
    """The part that goes to the rank's replica."""
    step_limit: int


class Ending(IntEnum):
    """The lower ones cause the higher ones."""

    BAD_INPUT = 0
    CRASHED = 1
    DIED = 2
    HUNG = 3
    OUT_OF_STEP = 4
    LEFT_WAITING = 5
    DONE = 6


@dataclass(frozen=True)
class Reply:
    ending: Ending
    reason: str = ""
    log: Trace = field(default_factory=Trace)
    """Its collectives and accepted counts, as far as it came."""
    run: Run | None = None
    crash: Finding | None = None


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"


def _end_with_the_harness() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _move_in(folder: Path, rank: int) -> None:
    with log_file(folder, rank).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    tempfile.tempdir = str(folder)  # which the harness removes, however this process ends
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the harness ends its ranks itself
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGTERM, 2, chain=True)  # so that a hung rank's last output says where it hung
    threading.Thread(target=_end_with_the_harness, daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if sys.platform == "linux":
        # On a busy core, gloo's polling thread would otherwise preempt the holder of a lock and spin on it.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _connect(store: Path, rank: int, settings: Settings, wait: timedelta) -> None:
    own_gpu = settings.device == "cuda" and torch.cuda.device_count() >= settings.num_ranks
    if settings.device == "cuda":
        torch.cuda.set_device(rank if own_gpu else 0)
    backend, size = "cpu:gloo,cuda:nccl" if own_gpu else "gloo", settings.num_ranks
    meeting_point = dist.FileStore(str(store), size)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=meeting_point, rank=rank, world_size=size, timeout=wait)


def _ending(error: Exception) -> Ending:
    if isinstance(error, InputError):
        return Ending.BAD_INPUT
    cause = error.__cause__ or error
    if isinstance(cause, OutOfStep):
        return Ending.OUT_OF_STEP
    return Ending.LEFT_WAITING if isinstance(cause, PeerLost) else Ending.CRASHED


def _play(adapter: ReferenceAdapter, order: Order, wait: timedelta) -> Reply:
    ranks = SeveralRanks(order.settings, adapter.models(order.settings)[0], partial(dist.new_group, timeout=wait))
    try:
        run = adapter.run_rank(order.settings, order.scenario, order.step_limit, ranks)
        ranks.finish()
        return Reply(Ending.DONE, log=Trace(ranks.world.log), run=run)
    except Exception as error:
        traceback.print_exc()
        finding = error.finding if isinstance(error, Crash) else None
        return Reply(_ending(error), str(error), Trace(ranks.world.log), crash=finding)
    finally:
        ranks.world.handles.clear()  # with the last reference go the sockets, which frees any rank that still waits


def serve(index: int, first_rank: int, pipes: list[Connection], folder: Path) -> None:
    rank, adapter = first_rank + index, cache(ReferenceAdapter)
    _move_in(folder, rank)
    while True:
        store, wait, order = pipes[index].recv()
        print(f"rank {rank} of {order.settings.num_ranks} starts a run", flush=True)
        try:
            _connect(store, rank, order.settings, wait)
            with planted(order.faults):
                reply = _play(adapter(order.model, order.draft), order, wait)
        except RuntimeError as error:  # only from making the process groups
            traceback.print_exc()
            reply = Reply(Ending.LEFT_WAITING, f"the ranks did not all meet: {error}")
        if dist.is_initialized():
            dist.destroy_process_group()
        pipes[index].send(reply)
