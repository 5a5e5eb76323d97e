"""The tensors behind the pages. Page 0 is scratch: padding and rows that do not count write there."""

import torch
from torch import Tensor

from specparity.engine.model.config import ModelConfig
from specparity.engine.runtime import Runtime


def page_slots(pages: Tensor, page_size: int) -> Tensor:
    """[..., P] pages to their [..., P * page_size] slots."""
    return (pages[..., None] * page_size + torch.arange(page_size, device=pages.device)).flatten(-2)


class KVCache:
    def __init__(self, runtime: Runtime, config: ModelConfig, slots: int) -> None:
        self.runtime = runtime
        self.kv = runtime.unwritten(config.kv_layers, 2, slots, config.kv_heads, config.head_dim)
        self.layers = [(layer[0], layer[1]) for layer in self.kv]

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self.runtime.kernels.store_kv(*self.layers[layer], slots, keys, values)

    def read(self, slots: Tensor) -> Tensor:
        return self.kv.index_select(2, slots)

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        self.kv.index_copy_(2, destinations, self.read(sources))

    def poison(self, slots: Tensor) -> None:
        self.runtime.poison(self.kv, (slice(None), slice(None), slots))


class StateCache:
    """Recurrent states: the current one of each seat, and one saved at the end of each page of `interval` tokens."""

    def __init__(self, runtime: Runtime, width: int, seats: int, pages: int, interval: int) -> None:
        self.runtime = runtime
        self.interval = interval
        self.current = runtime.unwritten(seats, width, dtype=runtime.wide)
        self.saved = runtime.unwritten(pages, width, dtype=runtime.wide)

    def resume(self, seat: int, page: int | None) -> None:
        if page is None:
            self.current[seat].zero_()
        else:
            self.current[seat].copy_(self.saved[page])

    def advance(self, seats: Tensor, states: Tensor) -> None:
        self.current.index_copy_(0, seats, states)

    def save(self, slots: Tensor, states: Tensor) -> None:
        """Keeps the states [T, width] whose slot is the last of its page."""
        pages = (slots // self.interval).where((slots + 1) % self.interval == 0, 0)
        self.saved.index_copy_(0, pages, states)

    def poison(self, slots: Tensor) -> None:
        self.runtime.poison(self.saved, slots[:: self.interval] // self.interval)
