"""Every kernel in plain torch, and attention once more on torch's fused kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from specparity.kernels.interface import Backend, Layout


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums over `dtype` are taken."""
    return dtype if dtype == torch.float64 else torch.float32


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With tiny models, even a conversion that does nothing shows in the profile."""
    return x if x.dtype == dtype else x.to(dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _as((x * cos.unsqueeze(1)).addcmul_(x.roll(x.shape[-1] // 2, -1), sin.unsqueeze(1)), x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


def store_kv(key_cache: Tensor, value_cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    key_cache.index_copy_(0, slots, keys)
    value_cache.index_copy_(0, slots, values)


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=wide(logits.dtype))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, parents: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    batch, rows = parents.shape
    states = initial.new_empty(rows + 1, *initial.shape)
    states[0] = initial
    flat = states.flatten(0, 1)
    sources = (parents.T + 1) * batch + torch.arange(batch, device=q.device)
    columns = (k[..., None], v[..., None], decay[..., None, None], beta[..., None, None])
    for source, after, key, value, keep, write in zip(
        sources, states[1:], *(x.unbind(1) for x in columns), strict=True
    ):
        state = flat.index_select(0, source) * keep
        after.copy_(state + write * (value - state @ key) * key.mT)
    states = states[1:].transpose(0, 1)
    return (states @ q[..., None])[..., 0], states


@dataclass(frozen=True)
class _Padded:
    """A layout as a rectangle of B requests by Q rows by L keys, in the order in which the products read it."""

    queries: Tensor
    """[B, kv_heads, group, Q], flat: the row and head of q behind each cell."""
    keys: Tensor
    """[B, kv_heads, L], flat: the slot and head of each key."""
    bias: Tensor
    """[B * kv_heads, group * Q, L]: 0 where a row sees a key, else -inf."""
    cells: Tensor
    """[T, heads], flat: the cell behind each row and head of the output."""
    covered: Tensor
    """[T, 1, 1]"""


def _visible(layout: Layout, rows: Tensor) -> Tensor:
    """[B, Q, L]: which entries of its request's table each of `rows` [B, Q] sees."""
    length = layout.slots.shape[1]
    columns = torch.arange(length + 1, device=rows.device)
    count = prefix = layout.prefix_lens[rows].unsqueeze(-1)
    visible = columns < prefix
    if layout.tail is not None:
        tail = layout.tail[rows]
        listed = tail >= 0
        count = prefix + listed.sum(-1, keepdim=True)
    if layout.window is not None:
        visible &= columns >= count - layout.window
    if layout.tail is not None:
        if layout.window is not None:
            listed &= prefix + torch.arange(tail.shape[-1], device=rows.device) >= count - layout.window
        visible.scatter_(-1, tail.where(listed, length), True)
    return visible[..., :length]


def _pad(layout: Layout, q: Tensor, kv_heads: int) -> _Padded:
    total, heads, _ = q.shape
    batch, width = len(layout.slots), layout.max_query_len
    rows = layout.qo_indptr[:-1, None] + torch.arange(width, device=q.device)
    live = rows < layout.qo_indptr[1:, None]
    rows = rows.clamp(max=total - 1)
    visible = _visible(layout, rows) & live.unsqueeze(-1)

    # A slot that no row sees is never loaded: one that is seen stands in for it.
    seen = visible.any(1)
    slots = layout.slots.where(seen, layout.slots.gather(1, seen.max(1, keepdim=True).indices))
    head = torch.arange(heads, device=q.device)
    bias = q.new_full(visible.shape, -torch.inf, dtype=wide(q.dtype)).masked_fill_(visible, 0)
    first_cells = torch.arange(batch * heads * width, device=q.device).view(batch, heads, width)[:, 0]
    cells = rows.new_full((total + 1,), -1).index_put_((rows.where(live, total),), first_cells)[:total, None]
    return _Padded(
        queries=(rows.unsqueeze(1) * heads + head.unsqueeze(1)).flatten(),
        keys=(slots.unsqueeze(1) * kv_heads + head[:kv_heads, None]).flatten(),
        bias=bias.repeat(1, heads, 1).view(batch * kv_heads, -1, slots.shape[1]),
        cells=(cells.clamp(min=0) + head * width).flatten(),
        covered=(cells >= 0).unsqueeze(-1),
    )


def _attend(mix: Callable[..., Tensor], q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    if "padded" not in layout.plans:
        layout.plans["padded"] = _pad(layout, q, keys.shape[1])
    padded, dim = layout.plans["padded"], q.shape[-1]
    q, keys, values = (
        x.reshape(-1, dim).index_select(0, index).view(len(padded.bias), -1, dim)
        for x, index in ((q, padded.queries), (keys, padded.keys), (values, padded.keys))
    )
    mixed = mix(q, keys, values, padded.bias).reshape(-1, dim).index_select(0, padded.cells)
    out.copy_(mixed.view(out.shape).where(padded.covered, out))


def _mix(q: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    q, keys, values = (_as(x, bias.dtype) for x in (q, keys, values))
    return torch.baddbmm(bias, q, keys.mT, alpha=q.shape[-1] ** -0.5).softmax(-1).bmm(values)


def _mix_fused(q: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    # cuDNN's kernel is left out, because it compiles a plan for every new shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q[None], keys[None], values[None], _as(bias, q.dtype)[None])


attention = partial(_attend, _mix)
fused_attention = partial(_attend, _mix_fused)

TORCH = Backend(linear, rms_norm, rotary, swiglu, store_kv, attention, log_softmax, delta_rule)
FUSED = replace(TORCH, attention=fused_attention)
