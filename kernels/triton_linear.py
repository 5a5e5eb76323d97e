"""The matrix product. One program walks all of K in order, so neither the tile nor the kind of load changes a bit."""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from specparity.kernels.triton_launch import await_turn, early_start, is_hopper, prefetch

_BAND = tl.constexpr(8)
"""Consecutive programs go down this many tiles before they move right, so that their operands stay in L2."""


@triton.jit
def _corner(m: tl.tensor, n: tl.tensor, tile_m: tl.constexpr, tile_n: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across = tl.cdiv(n, tile_n)
    down, right = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(m, tile_m), across, _BAND)
    return down * tile_m, right * tile_n


@triton.jit
def _store(out: tl.tensor, m: tl.tensor, n: tl.tensor, top: tl.tensor, left: tl.tensor, tile: tl.tensor) -> None:
    rows, columns = top + tl.arange(0, tile.shape[0])[:, None], left + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64) * n + columns, tile, (rows < m) & (columns < n))


@triton.jit(do_not_specialize=["m", "n"])
def _by_pointers(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    early: tl.constexpr,
) -> None:
    top, left = _corner(m, n, tile_m, tile_n)
    rows, columns = top + tl.arange(0, tile_m)[:, None], left + tl.arange(0, tile_n)[None, :]
    if early:  # The first weights travel while the kernel before still runs.
        lines = tl.arange(0, 8)[:, None] * 64
        prefetch(weight + columns.to(tl.int64) * weight_stride + lines, (columns < n) & (lines < k))
    await_turn(early)
    inner = tl.arange(0, tile_k)
    x += rows.to(tl.int64) * x_stride + inner[None, :]
    weight += columns.to(tl.int64) * weight_stride + inner[:, None]
    total = tl.zeros([tile_m, tile_n], tl.float32)
    for start in range(0, k, tile_k):
        inputs = tl.load(x + start, (rows < m) & (inner[None, :] < k - start), 0.0)
        weights = tl.load(weight + start, (columns < n) & (inner[:, None] < k - start), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    _store(out, m, n, top, left, total)


@triton.jit(do_not_specialize=["m", "k"])
def _by_descriptors(
    x: tl.tensor_descriptor,
    more_x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """A block's sides are powers of two, so a tile of another height is a block of `x` above one of `more_x`."""
    await_turn(early)
    height: tl.constexpr = x.block_shape[0]
    more: tl.constexpr = more_x.block_shape[0]
    top, left = _corner(m, n, tile_m, tile_n)
    # Rows past the end are slow to load. The last block overlaps the one above, and writes the same bits there.
    top, below = tl.minimum(top, m - height), tl.minimum(top + height, m - more)
    upper, lower = tl.zeros([height, tile_n], tl.float32), tl.zeros([more, tile_n], tl.float32)
    for start in range(0, k, tile_k):
        inputs, weights = x.load([top, start]), weight.load([left, start]).T
        if tile_m > height:
            more_inputs = more_x.load([below, start])
        upper = tl.dot(inputs, weights, upper)
        if tile_m > height:
            lower = tl.dot(more_inputs, weights, lower)
    _store(out, m, n, top, left, upper)
    if tile_m > height:
        _store(out, m, n, below, left, lower)


@dataclass(frozen=True)
class _Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int

    @property
    def height(self) -> int:
        """The rows of its upper block."""
        return 1 << self.m.bit_length() - 1

    def count(self, m: int, n: int) -> int:
        return int(triton.cdiv(m, self.m) * triton.cdiv(n, self.n))


_WAVE_TIMES = (
    (_Tile(64, 64, 128, 4, 6), 12),
    (_Tile(64, 128, 128, 4, 4), 16),
    (_Tile(192, 64, 64, 4, 6), 22),
    (_Tile(128, 128, 64, 8, 5), 25),
    (_Tile(192, 128, 64, 4, 5), 34),
    (_Tile(256, 128, 64, 8, 4), 45),
)
"""The tiles that load by descriptor, and the relative time of one on every multiprocessor."""


def _is_tuned_for(x: Tensor, weight: Tensor) -> bool:
    """The large tiles need Hopper and aligned rows, and a small product does not repay compiling several of them."""
    if not (x.is_cuda and x.itemsize == 2 and weight.numel() > 1 << 20):
        return False
    aligned = all(operand.data_ptr() % 16 == 0 and operand.stride(0) % 16 == 0 for operand in (x, weight))
    return aligned and x.shape[1] % 16 == 0 and is_hopper(x.device)


def _choose_tile(x: Tensor, weight: Tensor) -> tuple[_Tile, bool]:
    """The tile, and whether it loads by descriptor."""
    if not _is_tuned_for(x, weight):
        return _Tile(32, 32, 128 // x.itemsize, 4, 3), False
    m, n = len(x), len(weight)
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count
    narrow = n <= 32 * multiprocessors
    if m <= 16:
        return _Tile(16, 32, 512, 4, 4) if narrow else _Tile(16, 64, 128, 4, 5), False
    if m <= 32 and n <= 16 * multiprocessors:
        return _Tile(32, 16, 512, 4, 4), False
    if m < 64:
        return _Tile(64, 32, 256, 4, 4) if narrow else _Tile(64, 64, 128, 4, 6), False
    times = {
        tile: time * triton.cdiv(tile.count(m, n), multiprocessors) for tile, time in _WAVE_TIMES if tile.height <= m
    }
    return min(times, key=times.__getitem__), True


def linear(x: Tensor, weight: Tensor) -> Tensor:
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    tile, by_descriptors = _choose_tile(x, weight)
    grid, shape = (tile.count(m, n),), (tile.m, tile.n, tile.k)
    # All the arithmetic is inside `tl.dot`, so fusion has nothing to vary.
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True, **early_start(x.device)}
    if by_descriptors:
        rows = (x, tile.height), (x, tile.m - tile.height or tile.m), (weight, tile.n)
        blocks = (TensorDescriptor.from_tensor(operand, [count, tile.k]) for operand, count in rows)
        _by_descriptors[grid](*blocks, out, m, n, k, *shape, **options)
    else:
        strides = x.stride(0), weight.stride(0)
        _by_pointers[grid](x, weight, out, m, n, k, *strides, *shape, **options)
    return out
