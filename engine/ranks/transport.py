"""How tensors get from rank to rank. Every collective is built on one all-gather."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Members = tuple[int, ...]


class PeerLost(RuntimeError):
    """Another rank went away, or did not come in time."""


class Transport(Protocol):
    """One rank's end."""

    rank: int
    device: torch.device
    """Where tensors travel."""

    def open(self, members: Members) -> None:
        """Every rank opens every group, in the same order."""

    def gather(self, members: Members, x: Tensor) -> list[Tensor]:
        """The `x` of each member. Nobody may write to one of them afterwards."""

    def close(self) -> None:
        """Frees any rank that still waits for this one."""


class Distributed:
    """An initialized torch.distributed."""

    def __init__(self, new_group: Callable[[list[int]], object]) -> None:
        self.rank, self.new_group = dist.get_rank(), new_group
        self.device = torch.device("cuda" if "nccl" in dist.get_backend() else "cpu")
        self.handles: dict[Members, Any] = {}

    def open(self, members: Members) -> None:
        self.handles[members] = self.new_group(list(members))

    def gather(self, members: Members, x: Tensor) -> list[Tensor]:
        parts = [x if member == self.rank else torch.empty_like(x) for member in members]
        try:
            (dist.all_gather if x.is_cuda else _exchange)(parts, x, self.handles[members])
        except RuntimeError as error:
            raise PeerLost(str(error)) from None
        return parts

    def close(self) -> None:
        self.handles.clear()  # with the last reference go the sockets


def _exchange(parts: list[Tensor], x: Tensor, group: Any) -> None:
    """An all-gather by sends, which gloo makes at once. It hands a collective to a thread, at thrice the cost."""
    others = [index for index, part in enumerate(parts) if part is not x]
    receipts = [group.recv([parts[index]], index, 0) for index in others]
    for transfer in (*[group.send([x], index, 0) for index in others], *receipts):
        transfer.wait()
