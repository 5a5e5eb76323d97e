"""The matrix product. One program walks all of K in order, so the tile, chosen for speed, changes no bit."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

_BAND = tl.constexpr(8)
"""Consecutive programs go down this many tiles before they move right, so that their operands stay in L2."""


@triton.jit(do_not_specialize=["m"])
def _linear(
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
) -> None:
    across = tl.cdiv(n, tile_n)
    down, right = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(m, tile_m), across, _BAND)
    rows = (down * tile_m + tl.arange(0, tile_m))[:, None]
    columns = (right * tile_n + tl.arange(0, tile_n))[None, :]
    inner = tl.arange(0, tile_k)
    x += rows.to(tl.int64) * x_stride + inner[None, :]
    weight += columns.to(tl.int64) * weight_stride + inner[:, None]
    total = tl.zeros([tile_m, tile_n], tl.float32)
    for start in range(0, k, tile_k):
        left = tl.load(x + start, (rows < m) & (inner[None, :] < k - start), 0.0)
        upper = tl.load(weight + start, (columns < n) & (inner[:, None] < k - start), 0.0)
        total = tl.dot(left, upper, total, input_precision="ieee")
    tl.store(out + rows.to(tl.int64) * n + columns, total, (rows < m) & (columns < n))


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int


def _choose_tile(m: int, n: int, k: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(32, 32, 32, 4, 2)
    if n * k <= 1 << 20:
        return Tile(32, 32, 64, 4, 3)
    if m <= 16:
        return Tile(16, 32, 256, 4, 4)
    if m <= 256:
        return Tile(64, 64, 128, 4, 4)
    return Tile(128, 256, 64, 8, 4)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    tile = _choose_tile(m, n, k, x.dtype)
    _linear[(triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)](
        *(x, weight, out, m, n, k, x.stride(0), weight.stride(0), tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
