"""Collectives that say what they are before they move data, so that ranks out of step fail at once."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from specparity.engine.graphs.recorded import open_recording
from specparity.engine.ranks.transport import Transport
from specparity.engine.trace import Collective, Event
from specparity.kernels.torch_backend import wide


class OutOfStep(RuntimeError):
    """The ranks of a group met in different collectives."""


class World:
    """One rank's side of the collectives. Every rank must name the same `groups`."""

    def __init__(self, groups: Iterable[tuple[int, ...]], transport: Transport) -> None:
        self.transport, self.rank, self.step = transport, transport.rank, 0
        for members in sorted(set(groups)):
            if len(members) > 1:
                transport.open(members)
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

    def _gather(self, x: Tensor) -> list[Tensor]:
        transport = self.world.transport
        dtype = wide(x.dtype) if x.is_floating_point() else x.dtype
        return transport.gather(self.members, x.to(transport.device, dtype, copy=True).contiguous())

    def announce(self, name: str, value: int = 0) -> list[int]:
        """Checks that every member is at the same collective of the same step, and returns the value of each."""
        if self.alone:
            return [value]
        world = self.world
        world.log.append(Collective(world.step, self.members, name, world.replaying))
        mark = zlib.crc32(f"{world.step} {name}".encode())
        marks, values = torch.stack(world.transport.gather(self.members, torch.tensor([mark, value])), 1).tolist()
        if set(marks) != {mark}:
            raise OutOfStep(f"in step {world.step}, not all of ranks {self.members} are at {name}")
        return list(values)

    def sum(self, name: str, x: Tensor) -> Tensor:
        def all_reduce(x: Tensor) -> Tensor:
            self.announce(f"all-reduce of {name} {list(x.shape)}")
            return reduce(torch.add, self._gather(x)).to(x)

        return x if self.alone else self.world.recordable(all_reduce, x, *x.shape)

    def broadcast(self, name: str, x: Tensor, source: int) -> Tensor:
        """`x` as the rank `source` has it."""

        def broadcast(x: Tensor) -> Tensor:
            self.announce(f"broadcast of {name} {list(x.shape)} from rank {source}")
            return self._gather(x)[self.members.index(source)].to(x, copy=True)

        return x if self.alone else self.world.recordable(broadcast, x, *x.shape)

    def pooled(self, product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
        """Each member multiplies the rows of all, padded to one count, by its part of `weight` [N, K]."""
        own = weight.chunk(len(self.members))[self.index]

        def all_gather(x: Tensor) -> Tensor:
            most = max(self.announce(f"all-gather of rows for a product with {list(weight.shape)}", len(x)))
            padded = torch.cat([x, x.new_zeros(most - len(x), x.shape[1])])
            rows = torch.cat(self._gather(padded)).to(x)
            columns = torch.cat(self._gather(product(rows, own)), 1)
            return columns[self.index * most :][: len(x)].to(x)

        return product(x, weight) if self.alone else self.world.recordable(all_gather, x, len(x), len(weight))
