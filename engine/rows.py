"""Where the rows of a pass lie: whose they are, at which positions, what they see and where their KV goes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specparity.engine.runtime import Runtime
from specparity.kernels.interface import Layout


class Batch(NamedTuple):
    """B requests, on the device. Zeros describe padding: seat 0 and page 0 are scratch."""

    seats: Tensor
    """[B]"""
    lengths: Tensor
    """[B]: positions whose KV the target holds. While decoding, that is the root's position."""
    tokens: Tensor
    """[B, L]: prompt and output so far, then stale ids."""
    adapters: Tensor
    """[B]: LoRA slots, from 1."""
    target_slots: Tensor
    """[B, L]: the cache slot of each position."""
    draft_slots: Tensor
    state_slots: Tensor

    @property
    def roots(self) -> Tensor:
        return self.tokens.gather(1, self.lengths[:, None])


@dataclass(frozen=True)
class Span:
    """T rows, of which each request has a run of consecutive ones."""

    widths: tuple[int, ...]
    owners: Tensor
    """[T]: each row's request."""
    offsets: Tensor
    """[T]: each row's place in its run."""
    qo_indptr: Tensor
    """[B + 1]"""

    @classmethod
    def of(cls, runtime: Runtime, widths: tuple[int, ...]) -> "Span":
        if set(widths) == {1}:
            starts = runtime.arange(len(widths) + 1)
            return cls(widths, starts[:-1], runtime.zeros(len(widths)), starts)
        if len(set(widths)) == 1:  # needs no upload, so a graph can hold it
            width, rows = widths[0], runtime.arange(sum(widths))
            return cls(widths, rows // width, rows % width, runtime.arange(len(widths) + 1) * width)
        owners = runtime.upload(np.repeat(np.arange(len(widths)), widths))
        qo_indptr = runtime.upload(np.cumsum((0, *widths)))
        return cls(widths, owners, runtime.arange(sum(widths)) - qo_indptr[owners], qo_indptr)

    @classmethod
    def uniform(cls, runtime: Runtime, batch: Batch, width: int) -> "Span":
        return cls.of(runtime, (width,) * len(batch.seats))

    def row(self, offsets: Tensor) -> Tensor:
        """[B]: the row at each request's given offset."""
        return self.qo_indptr[:-1] + offsets


@dataclass(frozen=True)
class Rows:
    span: Span
    positions: Tensor
    """[T]"""
    write_slots: Tensor
    """[T]"""
    layout: Layout
    parents: Tensor
    """[B, longest run]: the offset of the row that each row follows, or -1."""


def _predecessors(span: Span) -> Tensor:
    return torch.arange(-1, max(span.widths) - 1, device=span.owners.device).repeat(len(span.widths), 1)


def causal_rows(span: Span, starts: Tensor, slots: Tensor) -> Rows:
    """Each request's rows continue its sequence from position `starts`."""
    positions = starts[span.owners] + span.offsets
    layout = Layout(slots, span.qo_indptr, max(span.widths), positions + 1)
    return Rows(span, positions, slots[span.owners, positions], layout, _predecessors(span))


def tree_rows(span: Span, starts: Tensor, slots: Tensor, ancestors: Tensor) -> Rows:
    """Each row sees the first `starts` positions, then its `ancestors` [B, width, depth].

    Those are offsets from `starts`, top down and filled with -1. The last is where the row itself is stored.
    """
    listed = ancestors >= 0
    depths = listed.sum(-1, keepdim=True) - 1
    prefix_lens = starts[span.owners]
    tail = (ancestors + starts[:, None, None]).where(listed, -1)
    layout = Layout(slots, span.qo_indptr, max(span.widths), prefix_lens, tail.flatten(0, 1))
    write_slots = slots.gather(1, tail.gather(2, depths)[..., 0]).flatten()
    parents = ancestors.gather(2, (depths - 1).clamp(min=0)).where(depths > 0, -1)[..., 0]
    return Rows(span, prefix_lens + depths.flatten(), write_slots, layout, parents)
