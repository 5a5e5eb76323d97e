"""What the device knows of each running request, so that a step can be launched before the last is settled."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from specparity.engine.cache.prefixes import Caches
from specparity.engine.limits import Limits
from specparity.engine.rows import Batch
from specparity.engine.runtime import Runtime
from specparity.engine.scenario import CacheName
from specparity.engine.sequence import Lease


class Seats:
    def __init__(self, runtime: Runtime, limits: Limits, caches: Caches) -> None:
        self.runtime, self.caches, self.positions = runtime, caches, limits.positions
        self.tokens = runtime.zeros(limits.seats, limits.positions)
        self.lengths = runtime.zeros(limits.seats)

    def admit(self, lease: Lease) -> None:
        self.tokens[lease.seat, : len(lease.sequence.tokens)] = self.runtime.upload(lease.sequence.tokens)
        self.lengths[lease.seat].fill_(lease.settled)

    def _table(self, name: CacheName, seats: list[int], positions: int) -> NDArray[np.int64]:
        """The slots [B, positions], or no columns for a cache that this engine lacks."""
        if name not in self.caches.pools:
            return np.zeros((len(seats), 0), np.int64)
        return self.caches.pools[name].slots(seats, positions)

    def slots(self, name: CacheName, seats: list[int], positions: int) -> Tensor:
        return self.runtime.upload(self._table(name, seats, positions))

    def reach(self, leases: list[Lease]) -> int:
        """No row of these requests goes beyond this position, so a pass with no graph need look no further."""
        pool = self.caches.pools["target"]
        return max(pool.lengths[lease.seat] for lease in leases) * pool.page_size

    def batch(self, seats: list[int], adapters: list[int], positions: int) -> Batch:
        tables = (self._table(name, seats, positions) for name in ("target", "draft", "state"))
        index, adapter_slots, *slots = self.runtime.upload_together(np.array(seats), np.array(adapters), *tables)
        return Batch(index, self.lengths[index], self.tokens[index, :positions], adapter_slots, *slots)

    def append(self, batch: Batch, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Writes `tokens` [B, n] after the roots and records the new `lengths`. Returns the batch's new history."""
        places = batch.lengths[:, None] + 1 + self.runtime.arange(tokens.shape[1])
        self.tokens[batch.seats[:, None], places] = tokens
        self.lengths[batch.seats] = lengths
        return batch.tokens.scatter(1, places, tokens)
