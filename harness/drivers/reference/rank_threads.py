"""Ranks as threads that take turns, and hand each other their tensors where they lie.

With tiny models, processes spend much of a run in meeting. On one GPU they also wait for a time slice at every
collective, to copy through the host.
"""

import io
import sys
import traceback
from collections import defaultdict, deque
from threading import Condition, Thread

import torch
from torch import Tensor

from specparity.engine.ranks.transport import Members, PeerLost
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.drivers.reference.rank_runs import GRACE_SECONDS, Order, RankStatus, Reply, hung, join_all, play


class _Meeting:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.turn = Condition()
        """Held by the one rank that runs."""
        self.running = 0
        self.mail = defaultdict[tuple[Members, int, int], deque[Tensor]](deque)
        """By group, sender and receiver."""
        self.gone: set[int] = set()


class _Mailbox:
    def __init__(self, meeting: _Meeting, rank: int, device: torch.device) -> None:
        self.meeting, self.rank, self.device = meeting, rank, device

    def open(self, members: Members) -> None:
        """A group needs no set-up."""

    def gather(self, members: Members, x: Tensor) -> list[Tensor]:
        for member in members:
            self.meeting.mail[members, self.rank, member].append(x)
        self.meeting.turn.notify_all()
        return [self._receive(members, member) for member in members]

    def _receive(self, members: Members, sender: int) -> Tensor:
        meeting = self.meeting
        letters = meeting.mail[members, sender, self.rank]
        meeting.turn.wait_for(lambda: letters or sender in meeting.gone, meeting.patience)
        meeting.running = self.rank
        if not letters or self.rank in meeting.gone:
            raise PeerLost(f"rank {sender} did not come to a collective of ranks {members}")
        return letters.popleft()

    def close(self) -> None:
        self.meeting.gone.add(self.rank)
        self.meeting.turn.notify_all()


class RankThreads:
    """For one run. A thread cannot be killed, so one that hangs is left behind."""

    def __init__(self, driver: ReferenceDriver) -> None:
        self._driver = driver
        self._logs = defaultdict[int, io.StringIO](io.StringIO)

    def play(self, orders: list[Order], timeout: float) -> list[Reply]:
        """A reply for each rank, within `timeout` seconds. Ranks wait half of that for each other, and then answer."""
        meeting, replies = _Meeting(timeout / 2), dict[int, Reply]()

        def work(rank: int) -> None:
            mailbox = _Mailbox(meeting, rank, torch.device(orders[rank].settings.device))
            with meeting.turn:
                meeting.running = rank
                try:
                    replies[rank] = play(self._driver, orders[rank], mailbox, self._logs[rank])
                except BaseException as error:  # what would have ended a rank's process
                    traceback.print_exc(file=self._logs[rank])
                    replies[rank] = Reply(RankStatus.DIED, f"the engine crashed: a thread ended with {error!r}")
                    mailbox.close()

        threads = [Thread(target=work, args=(rank,), daemon=True) for rank in range(len(orders))]
        for thread in threads:
            thread.start()
        try:
            join_all(threads, timeout)
            answered, stuck = dict(replies), meeting.running
            if stuck not in answered and (frame := sys._current_frames().get(threads[stuck].ident or 0)):
                traceback.print_stack(frame, file=self._logs[stuck])
            waiting = Reply(RankStatus.LEFT_WAITING, f"rank {stuck} never gave up its turn")
            return [answered.get(rank, hung(timeout) if rank == stuck else waiting) for rank in range(len(orders))]
        finally:
            meeting.gone.update(range(len(orders)))  # which ends each at its next collective
            join_all(threads, GRACE_SECONDS)

    def last_output(self, rank: int) -> str:
        return self._logs[rank].getvalue()
