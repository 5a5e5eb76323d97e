"""The arithmetic of attention. Every route to a row's result goes through these steps, in one order.

A row's list of keys has two parts: the last `RECENT` keys, and the body before them. The body is cut at fixed
logical positions into segments, and those into blocks. The recent keys make one state, each segment makes one by
absorbing its blocks in order, and the states are merged one by one: the recent keys, then the segments in order.
A step in which a row sees nothing leaves its bits as they are, which is what lets rows share a tile.
"""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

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
    """[rows, 1]: the sum of the weights. An open state keeps 16 partial sums, which spares each step a reduction."""
    weighted: tl.tensor
    """[rows, D]: the weighted sum of the values."""


@triton.jit
def empty(q: tl.tensor, sums: tl.constexpr = RECENT) -> State:
    """An open state for the rows of `q`, or a closed one if `sums` is 1."""
    peak = tl.full([q.shape[0]], FLOOR, tl.float32)
    return State(peak, tl.zeros([q.shape[0], sums], tl.float32), tl.zeros(q.shape, tl.float32))


@triton.jit
def _sum_by_halves(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The order of `tl.sum` follows the tile's spread over threads, but two numbers have only one sum."""
    for _ in tl.static_range(4):
        if x.shape[1] > width:
            x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x


@triton.jit
def hide(scores: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _weigh(state: State, scores: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The new peak, and the weights under it. Scores are scaled by log2(e) too, for `exp2`."""
    scale: tl.constexpr = dim**-0.5 * 1.4426950408889634
    peak = tl.maximum(state.peak, tl.max(scores, 1) * scale)
    return peak, tl.exp2(tl.fma(scores, scale, -peak[:, None]))


@triton.jit
def absorb(state: State, scores: tl.tensor, values: tl.tensor, dim: tl.constexpr) -> State:
    """Takes one block of the body into an open state."""
    peak, weights = _weigh(state, scores, dim)
    fade = tl.exp2(state.peak - peak)[:, None]
    total = tl.fma(state.total, fade, _sum_by_halves(weights, RECENT))
    return State(peak, total, tl.dot(weights.to(values.dtype), values, state.weighted * fade, input_precision="ieee"))


@triton.jit
def absorb_recent(
    state: State, scores: tl.tensor, values: tl.tensor, own: tl.tensor, visible: tl.tensor, dim: tl.constexpr
) -> State:
    """Takes in several tokens' recent keys, which lie side by side.

    `own` [rows, tokens, 1] picks at most one token for a row, and the state of such a row is still empty.
    """
    own_scores = tl.max(hide(scores.reshape(own.shape[0], own.shape[1], RECENT), own), 1)
    peak, weights = _weigh(state, hide(own_scores, visible), dim)
    spread = tl.where(own, weights.to(values.dtype)[:, None, :], 0.0).reshape(scores.shape)
    return State(peak, state.total + weights, tl.dot(spread, values, state.weighted, input_precision="ieee"))


@triton.jit
def close(state: State) -> State:
    return State(state.peak, _sum_by_halves(state.total, 1), state.weighted)


@triton.jit
def merge(left: State, right: State) -> State:
    peak = tl.maximum(left.peak, right.peak)
    fade_left, fade_right = tl.exp2(left.peak - peak)[:, None], tl.exp2(right.peak - peak)[:, None]
    total = tl.fma(left.total, fade_left, right.total * fade_right)
    return State(peak, total, tl.fma(left.weighted, fade_left, right.weighted * fade_right))


@triton.jit
def finish(state: State) -> tl.tensor:
    return state.weighted * (1.0 / state.total)
