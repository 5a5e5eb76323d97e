"""The matrix products of an 8B Llama."""

import time
from collections.abc import Iterator

from torch import Tensor

from benchmarks.timing import Row, copies_for, device_time, random, read_time
from specparity.kernels.triton_backend import TRITON

SHAPES = (
    ("qkv", 6144, 4096),
    ("o", 4096, 4096),
    ("gate and up", 28672, 4096),
    ("down", 4096, 14336),
    ("head", 128256, 4096),
)
BATCHES = (1, 16, 32, 64, 96, 128, 160, 256, 384, 512, 700, 1024, 1500, 2048)
"""Five of these lie between powers of two."""


def _time_per_operation() -> float:
    """cuBLAS on large square matrices stands for the device's arithmetic rate."""
    square = random(8192, 8192)
    return device_time(lambda _: square @ square.T) / (2 * 8192**3)


def _measure(work: str, x: Tensor, weights: Tensor, limit: float) -> Row:
    def ours(copy: int) -> Tensor:
        return TRITON.linear(x, weights[copy])

    def cublas(copy: int) -> Tensor:
        return x @ weights[copy].T

    # Heavy products lower the clock for whatever runs next, so each side goes first once.
    first, second, third, fourth = (device_time(call, len(weights)) for call in (ours, cublas, cublas, ours))
    return Row(work, (first + fourth) / 2, "cuBLAS", (second + third) / 2, limit)


def rows() -> Iterator[Row]:
    weights = {name: random(copies_for(2 * n * k), n, k) for name, n, k in SHAPES}
    reads = {name: read_time(copies) for name, copies in weights.items()}
    per_operation = _time_per_operation()
    time.sleep(1)  # The clock recovers.
    for m in BATCHES:
        for name, n, k in SHAPES:
            limit = max(reads[name], 2 * m * n * k * per_operation)
            yield _measure(f"Product, {name}, M = {m}", random(m, k), weights[name], limit)
