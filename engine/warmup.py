"""Dummy steps, for start-up and for idle replicas. Their requests use the scratch seat and the scratch page."""

import math

from specparity.engine.limits import Limits
from specparity.engine.rows import Batch, Span
from specparity.engine.worker import Worker

_EVERY_SIZE_BELOW = 64


class WarmUp:
    def __init__(self, worker: Worker, limits: Limits) -> None:
        self.worker, self.limits = worker, limits
        self.row_bound = limits.row_bound(worker.drafter.extra_rows if worker.drafter else 0)

    def dummy_batch(self, requests: int) -> Batch:
        batch = self.worker.seats.batch([0] * requests, [0] * requests, self.limits.positions)
        return batch._replace(lengths=batch.lengths.zero_())

    def sizes(self) -> list[int]:
        """Every small size, then doubling, and the two largest: the target's and the drafter's."""
        doubling = (1 << n for n in range(self.row_bound.bit_length()))
        small = range(1, min(self.row_bound, _EVERY_SIZE_BELOW))
        return sorted({*small, *doubling, self.limits.token_budget, self.row_bound})

    def check_size(self, rows: int, bound: int) -> None:
        if rows > bound:
            raise RuntimeError(f"a dummy batch of {rows} rows exceeds the bound of {bound}")

    def dummy_run(self, rows: int) -> None:
        """The drafter adds its own rows, so it is given no more than the target can have."""
        self.check_size(rows, self.row_bound)
        requests, runtime = min(rows, self.limits.seats - 1), self.worker.runtime
        span = Span.of(runtime, tuple(math.ceil((rows - n) / requests) for n in range(requests)))
        batch, last = self.dummy_batch(requests), runtime.zeros(requests)
        computed = self.worker.read_chunks(batch, span, last, lora=self.worker.target.loras.count > 0)
        if rows <= self.limits.token_budget:
            self.worker.draft_chunks(batch, span, computed.features, last)

    def run_every_size(self) -> None:
        for rows in self.sizes():
            self.dummy_run(rows)

    def capture_graphs(self) -> None:
        graphs = self.worker.graphs
        for size in reversed(graphs.sizes):
            for lora in graphs.variants:
                self.worker.decode([], self.dummy_batch(size), lora)
        graphs.seal()
