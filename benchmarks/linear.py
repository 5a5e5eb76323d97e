"""The matrix products of an 8B Llama."""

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


def _time_per_operation() -> float:
    """cuBLAS on large square matrices stands for the device's arithmetic rate."""
    square = random(8192, 8192)
    return device_time(lambda _: square @ square.T) / (2 * 8192**3)


def _measure(work: str, x: Tensor, weights: Tensor, limit: float) -> Row:
    ours = device_time(lambda copy: TRITON.linear(x, weights[copy]), len(weights))
    return Row(work, ours, "cuBLAS", device_time(lambda copy: x @ weights[copy].T, len(weights)), limit)


def rows() -> Iterator[Row]:
    per_operation = _time_per_operation()
    for name, n, k in SHAPES:
        weights = random(copies_for(2 * n * k), n, k)
        read = read_time(weights)
        for m in (1, 16, 32, 64, 128, 256, 512, 1024, 2048):
            limit = max(read, 2 * m * n * k * per_operation)
            yield _measure(f"Product, {name}, M = {m}", random(m, k), weights, limit)
