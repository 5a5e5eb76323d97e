"""The arithmetic of attention. Every route to a row's result goes through these steps, in one order.

A row's list of keys is cut at fixed logical positions into segments, and those into blocks. A segment starts from
the empty state and absorbs its blocks in order, and the segments' states are merged from left to right. A block or
a segment in which a row sees nothing leaves its bits as they are, which is what lets rows share a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(16)
"""The depth of one matrix instruction."""
SEGMENT = tl.constexpr(256)
FLOOR = tl.constexpr(-1e30)
"""The peak of the empty state. It is finite to keep NaN out of `peak - peak`."""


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
def score(q: tl.tensor, keys: tl.tensor, scale: tl.constexpr) -> tl.tensor:
    """In powers of two."""
    return tl.dot(q, keys.T, input_precision="ieee") * (scale * 1.4426950408889634)


@triton.jit
def absorb(state: State, scores: tl.tensor, values: tl.tensor) -> State:
    """Takes in blocks that lie side by side, of which each row sees at most one. A hidden key's score is -inf."""
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    fade = tl.exp2(state.peak - peak)
    weights = tl.exp2(scores - peak[:, None])
    weighted = tl.dot(weights.to(values.dtype), values, state.weighted * fade[:, None], input_precision="ieee")
    return State(peak, state.total * fade + _sum_by_halves(weights), weighted)


@triton.jit
def merge(left: State, right: State) -> State:
    peak = tl.maximum(left.peak, right.peak)
    fade_left, fade_right = tl.exp2(left.peak - peak), tl.exp2(right.peak - peak)
    total = left.total * fade_left + right.total * fade_right
    return State(peak, total, left.weighted * fade_left[:, None] + right.weighted * fade_right[:, None])


@triton.jit
def finish(state: State) -> tl.tensor:
    return state.weighted * (1.0 / state.total)[:, None]
