"""The signatures that every backend fills.

A bit-identical backend promises that a row's result depends on that row's own inputs alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Layout:
    """Which keys each of T query rows sees, for B requests. All tensors are int64 and contiguous.

    Row t of request b has an ordered list of keys: first the cache slots `slots[b, :prefix_lens[t]]`, then
    `slots[b, i]` for each i of `tail[t]` up to its first -1. The list is never empty. A causal row has no
    tail, and a tree node's tail is its ancestors and itself. Slots that no row of a request sees may hold NaN.
    """

    slots: Tensor
    """[B, L]"""
    qo_indptr: Tensor
    """[B + 1]: request b owns rows `qo_indptr[b]` to `qo_indptr[b + 1]`."""
    max_query_len: int
    """Sizes the grid: only this many rows of a request are computed."""
    prefix_lens: Tensor
    """[T]"""
    tail: Tensor | None = None
    """[T, W]"""
    window: int | None = None
    """If set, a row sees only the last `window` keys of its list."""
    plans: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    """The layers of a pass share one layout, so a kernel may keep here what it derives from it."""


Attention = Callable[[Tensor, Tensor, Tensor, Layout, Tensor], None]


@dataclass(frozen=True)
class Backend:
    """Inputs have unit stride in their last dimension and may be views otherwise. Nothing reads from the host."""

    linear: Callable[[Tensor, Tensor], Tensor]
    """(x [T, K], weight [N, K]) -> [T, N]"""
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    """(x [T, D], weight [D], eps) -> [T, D]"""
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(x [T, heads, D], cos [T, D], sin [T, D]) -> x * cos + roll(x, D / 2) * sin. Both tables are at least float32."""
    swiglu: Callable[[Tensor], Tensor]
    """(gate and up side by side [T, 2 I]) -> silu(gate) * up [T, I]"""
    store_kv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    """(key cache [slots, kv_heads, D], value cache, slots [T], keys [T, kv_heads, D], values).

    `slots` and the caches are contiguous, and so is each row of the keys and values.
    """
    attention: Attention
    """(q [T, heads, D], keys [slots, kv_heads, D], values, layout, out [T, heads, D]), scaled by D ** -0.5.

    Rows that the layout does not cover are left as they are in `out`.
    """
    log_softmax: Callable[[Tensor], Tensor]
    """(logits [T, V]) -> [T, V], in at least float32"""
    delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """(q, k, v [B, R, H, D], decay, beta [B, R, H], parents [B, R], initial [B, H, D, D]) -> (out, states).

    All contiguous and in at least float32. Row r starts from S, the state of row `parents[b, r]` < r, or `initial`
    for -1. Then S *= decay, S += beta * outer(v - S k, k), and out [B, R, H, D] = S q. States are [B, R, H, D, D].
    """
