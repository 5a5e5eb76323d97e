"""The ranks' processes: what each does, and the pool that keeps them from one run to the next."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from specparity.engine.ranks.shares import model_share
from specparity.engine.ranks.transport import Distributed
from specparity.engine.settings import Settings
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.drivers.reference.rank_runs import GRACE_SECONDS, Order, RankStatus, Reply, hung, join_all, play
from specparity.harness.faults.planting import planted

_LAST_LINES = 40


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


def has_a_gpu_each(settings: Settings) -> bool:
    return settings.device == "cuda" and torch.cuda.device_count() >= settings.num_ranks


def _connect(store: Path, rank: int, settings: Settings, wait: timedelta) -> None:
    own_gpu = has_a_gpu_each(settings)
    if settings.device == "cuda":
        torch.cuda.set_device(rank if own_gpu else 0)
    backend, size = "cpu:gloo,cuda:nccl" if own_gpu else "gloo", settings.num_ranks
    meeting_point = dist.FileStore(str(store), size)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=meeting_point, rank=rank, world_size=size, timeout=wait)


def _work_as_a_rank(index: int, first_rank: int, pipes: list[Connection], folder: Path) -> None:
    rank, driver = first_rank + index, cache(ReferenceDriver)
    _move_in(folder, rank)
    while True:
        store, wait, order = pipes[index].recv()
        print(f"rank {rank} of {order.settings.num_ranks} starts a run", flush=True)
        try:
            _connect(store, rank, order.settings, wait)
            with planted(order.faults):
                transport = Distributed(partial(dist.new_group, timeout=wait))
                reply = play(driver(order.model, order.draft), order, transport, sys.stderr)
        except RuntimeError as error:  # only from making the process groups
            traceback.print_exc()
            reply = Reply(RankStatus.LEFT_WAITING, f"the ranks did not all meet: {error}")
        if dist.is_initialized():
            dist.destroy_process_group()
        model_share.cache_clear()  # a user's model may be large
        pipes[index].send(reply)


class RankPool:
    def __init__(self) -> None:
        self.runs = 0
        self.processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._directory = TemporaryDirectory(prefix="specparity-ranks-")
        self._folder = Path(self._directory.name)

    def _grow(self, count: int) -> None:
        if (missing := count - len(self.processes)) <= 0:
            return
        # One server imports torch and forks every rank, also those that replace the dead.
        multiprocessing.set_forkserver_preload([_work_as_a_rank.__module__])
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(missing)), strict=True)
        args = len(self.processes), theirs, self._folder
        context = start_processes(_work_as_a_rank, args, missing, join=False, daemon=True, start_method="forkserver")  # type: ignore[no-untyped-call]
        self.processes += context.processes
        self._pipes += ours
        for pipe in theirs:
            pipe.close()

    def play(self, orders: list[Order], timeout: float) -> list[Reply]:
        """A reply for each rank, within `timeout` seconds. Ranks wait half of that for each other, and then answer."""
        try:
            self._grow(len(orders))
            self.runs += 1
            store, peer_wait = self._folder / f"store{self.runs}", timedelta(seconds=timeout / 2)
            for rank, order in enumerate(orders):
                log_file(self._folder, rank).write_bytes(b"")
                with contextlib.suppress(BrokenPipeError):
                    self._pipes[rank].send((store, peer_wait, order))
            replies = self._collect(len(orders), timeout)
        except BaseException:
            self.stop()
            raise
        if any(reply.status in (RankStatus.DIED, RankStatus.HUNG) for reply in replies):
            self.stop()
        return replies

    def _collect(self, count: int, timeout: float) -> list[Reply]:
        replies: dict[int, Reply] = {}
        started = time.monotonic()
        deadline = started + timeout
        while (silent := set(range(count)) - replies.keys()) and (left := deadline - time.monotonic()) > 0:
            wait([end for rank in silent for end in (self._pipes[rank], self.processes[rank].sentinel)], left)
            for rank in silent:
                if reply := self._reply(rank):
                    replies[rank] = reply
            if any(reply.status is RankStatus.DIED for reply in replies.values()):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return [replies.get(rank, hung(time.monotonic() - started)) for rank in range(count)]

    def _reply(self, rank: int) -> Reply | None:
        process = self.processes[rank]
        if self._pipes[rank].poll():
            with contextlib.suppress(EOFError, OSError):
                reply: Reply = self._pipes[rank].recv()
                return reply
            process.join(GRACE_SECONDS)
        if (code := process.exitcode) is None:
            return None
        cause = f"signal {-code}" if code < 0 else f"exit status {code}"
        return Reply(RankStatus.DIED, f"the engine crashed: a process ended with {cause}")

    def last_output(self, rank: int) -> str:
        return "\n".join(log_file(self._folder, rank).read_text(errors="replace").splitlines()[-_LAST_LINES:])

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
        join_all(self.processes, GRACE_SECONDS)
        for process in self.processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self.processes, self._pipes = [], []

    def close(self) -> None:
        self.stop()
        self._directory.cleanup()
