"""Collectives that say what they are before they move data, so that ranks out of step fail at once."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specparity.engine.graphs.recorded import open_recording
from specparity.engine.trace import Collective, Event


class OutOfStep(RuntimeError):
    """The ranks of a group met in different collectives."""


class PeerLost(RuntimeError):
    """Another rank went away, or did not come in time."""


class World:
    """One rank's side of an initialized torch.distributed. Every rank must name the same `groups`."""

    def __init__(self, groups: Iterable[tuple[int, ...]], new_group: Callable[[list[int]], object]) -> None:
        self.rank, self.step = dist.get_rank(), 0
        self.device = torch.device("cuda" if "nccl" in dist.get_backend() else "cpu")
        """Where tensors travel."""
        self.handles = {members: new_group(list(members)) for members in sorted(set(groups)) if len(members) > 1}
        self.log: list[Event] = []
        self.buffers = self.registered = 0
        """How many collectives graphs have captured, and how many of their buffers the peers know."""
        self.replaying = False

    def recordable(self, collective: Callable[[Tensor], Tensor], x: Tensor, *shape: int) -> Tensor:
        """A capture runs nothing. As with a custom all-reduce, a replay needs a buffer that has been registered."""
        if (recording := open_recording()) is None:
            return collective(x)
        number = self.buffers
        self.buffers += 1

        def replay(live: Tensor) -> Tensor:
            if number >= self.registered:
                raise RuntimeError("a graph's collective was replayed before its buffer was registered")
            self.replaying = True
            result = collective(live)
            self.replaying = False
            return result

        return recording.call_on_replay(replay, x, shape)


@dataclass(frozen=True)
class Group:
    world: World
    members: tuple[int, ...]

    @property
    def alone(self) -> bool:
        return len(self.members) == 1

    @property
    def index(self) -> int:
        return self.members.index(self.world.rank)

    def _issue(self, operation: Callable[..., object], *args: object) -> None:
        try:
            operation(*args, group=self.world.handles[self.members])
        except RuntimeError as error:
            raise PeerLost(str(error)) from None

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [x if member == self.world.rank else torch.empty_like(x) for member in self.members]
        self._issue(dist.all_gather if x.is_cuda else self._exchange, parts, x)
        return parts

    def _exchange(self, parts: list[Tensor], x: Tensor, group: Any) -> None:
        """An all-gather by sends, which gloo makes at once. It hands a collective to a thread, at thrice the cost."""
        others = [index for index, part in enumerate(parts) if part is not x]
        receipts = [group.recv([parts[index]], index, 0) for index in others]
        for transfer in (*[group.send([x], index, 0) for index in others], *receipts):
            transfer.wait()

    def _travelling(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
        return x.to(self.world.device, dtype, copy=True).contiguous()

    def announce(self, name: str, value: int = 0) -> list[int]:
        """Checks that every member is at the same collective of the same step, and returns the value of each."""
        if self.alone:
            return [value]
        world = self.world
        world.log.append(Collective(world.step, self.members, name, world.replaying))
        mark = zlib.crc32(f"{world.step} {name}".encode())
        marks, values = torch.stack(self._gather(torch.tensor([mark, value])), 1).tolist()
        if set(marks) != {mark}:
            raise OutOfStep(f"in step {world.step}, not all of ranks {self.members} are at {name}")
        return list(values)

    def sum(self, name: str, x: Tensor) -> Tensor:
        def all_reduce(x: Tensor) -> Tensor:
            self.announce(f"all-reduce of {name} {list(x.shape)}")
            self._issue(dist.all_reduce, total := self._travelling(x))
            return total.to(x)

        return x if self.alone else self.world.recordable(all_reduce, x, *x.shape)

    def broadcast(self, name: str, x: Tensor, source: int) -> Tensor:
        """`x` as the rank `source` has it."""

        def broadcast(x: Tensor) -> Tensor:
            self.announce(f"broadcast of {name} {list(x.shape)} from rank {source}")
            self._issue(dist.broadcast, copy := self._travelling(x), source)
            return copy.to(x)

        return x if self.alone else self.world.recordable(broadcast, x, *x.shape)

    def pooled(self, product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
        """Each member multiplies the rows of all, padded to one count, by its part of `weight` [N, K]."""
        own = weight.chunk(len(self.members))[self.index]

        def all_gather(x: Tensor) -> Tensor:
            most = max(self.announce(f"all-gather of rows for a product with {list(weight.shape)}", len(x)))
            padded = torch.cat([x, x.new_zeros(most - len(x), x.shape[1])])
            rows = torch.cat(self._gather(self._travelling(padded))).to(x)
            columns = torch.cat(self._gather(self._travelling(product(rows, own))), 1)
            return columns[self.index * most :][: len(x)].to(x)

        return product(x, weight) if self.alone else self.world.recordable(all_gather, x, len(x), len(weight))
