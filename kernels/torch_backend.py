"""Every kernel in plain torch, and attention once more on torch's fused kernel."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from specparity.kernels.interface import Backend, Layout


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums over `dtype` are taken."""
    return torch.promote_types(dtype, torch.float32)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact = x.to(wide(x.dtype))
    return (exact * ((exact * exact).mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (x * cos[:, None] + x.roll(x.shape[-1] // 2, -1) * sin[:, None]).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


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
    """A layout as a rectangle of B requests by Q rows by L keys."""

    rows: Tensor
    """[B * Q]: the row of q behind each cell, where T stands for none."""
    slots: Tensor
    """[B * L]"""
    hidden: Tensor
    """[B, 1, 1, Q, L]"""


def _pad(layout: Layout) -> _Padded:
    total, length, device = len(layout.prefix_lens), layout.slots.shape[1], layout.slots.device
    rows = layout.qo_indptr[:-1, None] + torch.arange(layout.max_query_len, device=device)
    live = rows < layout.qo_indptr[1:, None]
    rows = rows.where(live, total)
    source = rows.clamp(max=total - 1)

    prefix = layout.prefix_lens[source][..., None]
    tail = None if layout.tail is None else layout.tail[source]
    count = prefix if tail is None else prefix + (tail >= 0).sum(-1, keepdim=True)
    first = count - (layout.window or length)
    columns = torch.arange(length + 1, device=device)
    visible = (columns < prefix) & (columns >= first)
    if tail is not None:
        inside = (tail >= 0) & (prefix + torch.arange(tail.shape[-1], device=device) >= first)
        visible = visible.scatter(-1, tail.where(inside, length), True)
    visible = visible[..., :length] & live[..., None]

    # A slot that no row sees is never loaded: one that is seen stands in for it.
    seen = visible.any(1)
    stand_in = layout.slots.gather(1, seen.to(torch.uint8).argmax(1, keepdim=True))
    return _Padded(rows.flatten(), layout.slots.where(seen, stand_in).flatten(), ~visible[:, None, None])


def _gather(q: Tensor, keys: Tensor, values: Tensor, layout: Layout) -> tuple[_Padded, Tensor, Tensor, Tensor]:
    """Queries as [B, kv_heads, group * Q, D], keys and values as [B, kv_heads, L, D]."""
    if "padded" not in layout.plans:
        layout.plans["padded"] = _pad(layout)
    padded = layout.plans["padded"]
    batch, (_, kv_heads, dim) = len(layout.slots), keys.shape
    q = q.index_select(0, padded.rows.clamp(max=len(q) - 1)).view(batch, layout.max_query_len, kv_heads, -1, dim)
    keys, values = (
        cache.transpose(0, 1).index_select(1, padded.slots).view(kv_heads, batch, -1, dim).transpose(0, 1)
        for cache in (keys, values)
    )
    return padded, q.permute(0, 2, 3, 1, 4).flatten(2, 3), keys, values


def _scatter(result: Tensor, padded: _Padded, layout: Layout, out: Tensor) -> None:
    rows = result.unflatten(2, (-1, layout.max_query_len)).permute(0, 3, 1, 2, 4).reshape(-1, *out.shape[1:])
    out.copy_(torch.cat([out, out[:1]]).index_copy_(0, padded.rows, rows)[:-1])


def attention(q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    padded, q, keys, values = _gather(q, keys, values, layout)
    exact = wide(q.dtype)
    scores = (q.to(exact) * q.shape[-1] ** -0.5) @ keys.to(exact).mT
    scores.unflatten(2, (-1, layout.max_query_len)).masked_fill_(padded.hidden, -torch.inf)
    _scatter((scores.softmax(-1) @ values.to(exact)).to(out.dtype), padded, layout, out)


def fused_attention(q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    padded, q, keys, values = _gather(q, keys, values, layout)
    mask = (~padded.hidden[:, 0]).repeat(1, 1, q.shape[2] // layout.max_query_len, 1)
    _scatter(F.scaled_dot_product_attention(q, keys, values, mask), padded, layout, out)


TORCH = Backend(linear, rms_norm, rotary, swiglu, attention, log_softmax, delta_rule)
FUSED = replace(TORCH, attention=fused_attention)
