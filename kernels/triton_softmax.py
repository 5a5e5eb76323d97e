"""The arithmetic of attention. Every route to a row's result goes through these steps, in one order.

A row's list of keys has two parts: the last `RECENT` keys, and the body before them. The body is cut at fixed
logical positions into segments, and those into blocks. The recent keys make one state, each segment makes one by
absorbing its blocks in order, and the states are merged one by one: the recent keys, then the segments in order.
A step in which a row sees nothing leaves its bits as they are, which is what lets rows share a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

RECENT = tl.constexpr(16)
"""The depth of one matrix instruction, so that these keys sum alike wherever they lie among hidden ones."""
SEGMENT = tl.constexpr(256)
FLOOR = tl.constexpr(-1e30)
"""The peak of the empty state. It is finite to keep NaN out of `peak - peak`."""


def block_size(dtype: torch.dtype) -> int:
    """float32 products are unrolled into scalar instructions, and wide ones are slow to compile."""
    return 16 if dtype == torch.float32 else 64


class State(NamedTuple):
    """In float32."""

    peak: tl.tensor
    """[rows]: the highest score."""
    total: tl.tensor
    """[rows]: the sum of the weights."""
    weighted: tl.tensor
    """[rows, D]: the weighted sum of the values."""


@triton.jit
def empty(rows: tl.constexpr, dim: tl.constexpr) -> State:
    return State(tl.full([rows], FLOOR, tl.float32), tl.zeros([rows], tl.float32), tl.zeros([rows, dim], tl.float32))


@triton.jit
def _sum_by_halves(x: tl.tensor) -> tl.tensor:
    """The order of `tl.sum` follows the tile's spread over threads, but two numbers have only one sum."""
    for _ in tl.static_range(8):
        if x.shape[1] > 1:
            x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x.reshape(x.shape[0])


@triton.jit
def score(q: tl.tensor, keys: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Scaled by log2(e) too, for `exp2`."""
    return tl.dot(q, keys.T, input_precision="ieee") * (dim**-0.5 * 1.4426950408889634)


@triton.jit
def hide(scores: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def absorb(state: State, scores: tl.tensor, values: tl.tensor) -> State:
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    fade = tl.exp2(state.peak - peak)
    weights = tl.exp2(scores - peak[:, None])
    total = state.total * fade + _sum_by_halves(weights)
    weighted = tl.dot(weights.to(values.dtype), values, state.weighted * fade[:, None], input_precision="ieee")
    return State(peak, total, weighted)


@triton.jit
def merge(left: State, right: State) -> State:
    peak = tl.maximum(left.peak, right.peak)
    fade_left, fade_right = tl.exp2(left.peak - peak), tl.exp2(right.peak - peak)
    total = left.total * fade_left + right.total * fade_right
    return State(peak, total, left.weighted * fade_left[:, None] + right.weighted * fade_right[:, None])


@triton.jit
def finish(state: State) -> tl.tensor:
    return state.weighted * (1.0 / state.total)[:, None]
