"""One cache's pages: free, held by seats, or idle with a published block in them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from specparity.engine.recorder import Recorder
from specparity.engine.scenario import CacheName
from specparity.engine.trace import Evicted, EvictionCause, Pages, Published


class PagePool:
    """Pages are numbered from 1. A table's other entries are 0, the scratch page."""

    def __init__(
        self,
        name: CacheName,
        page_size: int,
        tokens: int,
        table_shape: tuple[int, int],
        on_free: Callable[[list[int]], None],
        recorder: Recorder,
    ) -> None:
        seats, positions = table_shape
        self.name, self.page_size, self.on_free, self.recorder = name, page_size, on_free, recorder
        self.total = tokens // page_size
        self.table = np.zeros((seats, positions // page_size), np.int64)
        self.lengths = [0] * seats
        self.free = list(range(self.total, 0, -1))
        self.idle: dict[int, None] = {}
        """Least recently used first."""
        self.holders: Counter[int] = Counter()
        self.by_key: dict[bytes, int] = {}
        self.blocks: dict[int, tuple[bytes, int]] = {}
        """The key and the end of the block in each published page."""

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)

    def held(self, seat: int) -> list[int]:
        pages = self.table[seat, : self.lengths[seat]]
        return list(pages[pages > 0].tolist())

    def slots(self, seats: list[int], positions: int) -> NDArray[np.int64]:
        """[B, positions]"""
        pages, offsets = np.divmod(np.arange(positions), self.page_size)
        return self.table[seats][:, pages] * self.page_size + offsets

    def _append(self, seat: int, pages: list[int]) -> None:
        self.table[seat, self.lengths[seat] : self.lengths[seat] + len(pages)] = pages
        self.lengths[seat] += len(pages)
        self.holders.update(filter(None, pages))

    def share(self, seat: int, keys: Iterable[bytes | None]) -> None:
        """Starts a seat's table with published blocks. None leaves a place empty."""
        pages = [0 if key is None else self.by_key[key] for key in keys]
        for page in pages:
            self.idle.pop(page, None)
        self._append(seat, pages)

    def can_reserve(self, seat: int, tokens: int) -> bool:
        return self.pages_for(tokens) - self.lengths[seat] <= len(self.free) + len(self.idle)

    def reserve(self, seat: int, tokens: int) -> None:
        missing = self.pages_for(tokens) - self.lengths[seat]
        if missing > len(self.free):
            self.evict(self.victims(missing - len(self.free)), "pressure")
        if pages := [self.free.pop() for _ in range(missing)]:
            self._append(seat, pages)

    def victims(self, count: int) -> list[int]:
        return [page for page, _ in zip(self.idle, range(count), strict=False)]

    def publish(self, seat: int, index: int, key: bytes, request: str) -> None:
        """A block that another page already holds stays private."""
        if key not in self.by_key:
            page, end = int(self.table[seat, index]), (index + 1) * self.page_size
            self.by_key[key], self.blocks[page] = page, (key, end)
            self.recorder.emit(Published, self.name, page, request, end)

    def evict(self, pages: list[int], cause: EvictionCause) -> None:
        for page in pages:
            del self.idle[page], self.by_key[self.blocks.pop(page)[0]]
            self.recorder.emit(Evicted, self.name, page, cause)
        self._set_free(pages)

    def release(self, seat: int) -> None:
        """The last pages go first, so that eviction eats a sequence from its end."""
        pages = self.held(seat)[::-1]
        self.holders.subtract(pages)
        unheld = [page for page in pages if not self.holders[page]]
        self.idle.update((page, None) for page in unheld if page in self.blocks)
        self._set_free([page for page in unheld if page not in self.blocks])
        self.table[seat], self.lengths[seat] = 0, 0

    def _set_free(self, pages: list[int]) -> None:
        if pages:
            self.free += pages
            self.on_free(pages)

    def report(self, seats: dict[str, int]) -> None:
        held = {request: tuple(self.held(seat)) for request, seat in seats.items()}
        self.recorder.emit(Pages, self.name, self.total, tuple(self.free), tuple(self.idle), held)
