"""The ranks' processes. They live from one run to the next, unless one of them dies or hangs."""

import contextlib
import multiprocessing
import time
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.multiprocessing.spawn import start_processes

from specparity.harness.adapters.reference_ranks_process import Ending, Order, Reply, log_file, serve

_LAST_LINES = 40
_GRACE_SECONDS = 2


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
        multiprocessing.set_forkserver_preload([serve.__module__])
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(missing)), strict=True)
        args = len(self.processes), theirs, self._folder
        context = start_processes(serve, args, missing, join=False, daemon=True, start_method="forkserver")  # type: ignore[no-untyped-call]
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
        if any(reply.ending in (Ending.DIED, Ending.HUNG) for reply in replies):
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
            if any(reply.ending is Ending.DIED for reply in replies.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        hung = Reply(Ending.HUNG, f"the engine hung: no answer after {time.monotonic() - started:.0f} s (--timeout)")
        return [replies.get(rank, hung) for rank in range(count)]

    def _reply(self, rank: int) -> Reply | None:
        process = self.processes[rank]
        if self._pipes[rank].poll():
            with contextlib.suppress(EOFError, OSError):
                reply: Reply = self._pipes[rank].recv()
                return reply
            process.join(_GRACE_SECONDS)
        if (code := process.exitcode) is None:
            return None
        cause = f"signal {-code}" if code < 0 else f"exit status {code}"
        return Reply(Ending.DIED, f"the engine crashed: a process ended with {cause}")

    def last_output(self, rank: int) -> str:
        return "\n".join(log_file(self._folder, rank).read_text(errors="replace").splitlines()[-_LAST_LINES:])

    def stop(self) -> None:
        for process in self.processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()
        self.processes, self._pipes = [], []

    def close(self) -> None:
        self.stop()
        self._directory.cleanup()
