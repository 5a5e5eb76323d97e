"""Paged attention: how the work is dealt out to programs. No choice made here changes a bit.

A program either takes its tile through all of its keys, or through one part of them: part 0 is the recent keys, and
part 1 + i is segment i. A second kernel then merges the parts, in the order in which one program would have.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specparity.kernels.interface import Layout
from specparity.kernels.triton_softmax import FLOOR, RECENT, SEGMENT, State, block_size, empty, finish, merge
from specparity.kernels.triton_walk import Lists, Pages, find_rows, load_vectors, walk_body, walk_recent

_LAYOUT = ["slots", "length", "qo_indptr", "max_query_len", "prefix_lens", "tail", "width", "window"]
_SPARE = tl.constexpr(8)
"""A part's record is the weighted sum, then the peak and the total, padded to a whole memory sector."""


@triton.jit
def _store_vectors(
    base: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, vectors: tl.tensor, dim: tl.constexpr
) -> None:
    columns = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(base + offsets[:, None] + columns, vectors, wanted[:, None] & (columns < dim))


@triton.jit(do_not_specialize=[*_LAYOUT, "group", "tiles"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    out_strides: tl.tuple,
    slots: tl.tensor,
    length: tl.tensor,
    qo_indptr: tl.tensor,
    max_query_len: tl.tensor,
    prefix_lens: tl.tensor,
    tail: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    records: tl.tensor,
    group: tl.tensor,
    tiles: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    irregular: tl.constexpr,
    height: tl.constexpr,
    abreast: tl.constexpr,
    recent_stages: tl.constexpr,
) -> None:
    """The grid is (requests * tiles, KV heads, parts)."""
    request, top = tl.program_id(0) // tiles, tl.program_id(0) % tiles * height
    kv_head, part, parts = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    lists = Lists(qo_indptr, max_query_len, prefix_lens, tail, width, window)
    slots += request.to(tl.int64) * length
    pages = Pages(
        slots, keys + kv_head * key_strides[1], key_strides[0], values + kv_head * value_strides[1], value_strides[0]
    )
    index = top + tl.arange(0, height)
    rows, head = find_rows(lists, request, index // group), kv_head * group + index % group
    query = load_vectors(q, rows.token * q_strides[0] + head * q_strides[1], rows.live, dim)
    low = tl.maximum(part - 1, 0) * SEGMENT
    if low >= tl.max(rows.end):
        return

    state = empty(height, query.shape[1])
    if part == 0:
        state = walk_recent(query, lists, pages, rows, top, group, dim, abreast, recent_stages)
    high = tl.where(parts == 1, length + width, part * SEGMENT)
    state = walk_body(state, query, lists, pages, rows, low, high, dim, block, irregular)

    if parts == 1:
        _store_vectors(out, rows.token * out_strides[0] + head * out_strides[1], rows.live, finish(state), dim)
    else:
        record = ((rows.token * tl.num_programs(1) * group + head) * parts + part) * (dim + _SPARE)
        _store_vectors(records, record, rows.live, state.weighted, dim)
        tl.store(records + record + dim, state.peak, rows.live)
        tl.store(records + record + dim + 1, state.total, rows.live)


@triton.jit
def _load_state(records: tl.tensor, index: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> State:
    record = index * (dim + _SPARE)
    peak, total = tl.load(records + record + dim, wanted, FLOOR), tl.load(records + record + dim + 1, wanted, 0.0)
    return State(peak, total, load_vectors(records, record, wanted, dim))


@triton.jit(do_not_specialize=[*_LAYOUT, "parts"])
def _merge_parts(
    out: tl.tensor,
    out_strides: tl.tuple,
    qo_indptr: tl.tensor,
    max_query_len: tl.tensor,
    prefix_lens: tl.tensor,
    tail: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    records: tl.tensor,
    parts: tl.tensor,
    dim: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    """The grid is (requests * max_query_len, heads)."""
    lists, head = Lists(qo_indptr, max_query_len, prefix_lens, tail, width, window), tl.program_id(1).to(tl.int64)
    row = find_rows(lists, tl.program_id(0) // max_query_len, tl.program_id(0) % max_query_len + tl.arange(0, 1))
    recent = (row.token * tl.num_programs(1) + head) * parts
    state = _load_state(records, recent, row.live, dim)
    for lead in range(tl.min(row.first) // SEGMENT, tl.cdiv(tl.max(row.end) - RECENT, SEGMENT), unroll):
        # Unrolled, so that the loads are in flight together.
        for step in tl.static_range(unroll):
            segment = lead + step
            state = merge(state, _load_state(records, recent + 1 + segment, segment * SEGMENT < row.end - RECENT, dim))
    _store_vectors(out, row.token * out_strides[0] + head * out_strides[1], row.live, finish(state), dim)


@dataclass(frozen=True)
class _Tile:
    height: int
    abreast: int
    warps: int
    stages: int
    recent_stages: int
    enough: int
    """So many tiles fill the device without being split into parts."""
    unroll: int = 8


def _choose_tile(rows: int, dtype: torch.dtype) -> _Tile:
    if dtype == torch.float32:
        return _Tile(16, 1, 4, 3, 1, 512)
    return _Tile(16, 1, 4, 5, 1, 256) if rows <= 16 else _Tile(64, 4, 4, 3, 2, 128)


def attention(q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    (tokens, heads, dim), kv_heads, (batch, length) = q.shape, keys.shape[1], layout.slots.shape
    group = heads // kv_heads
    tile = _choose_tile(layout.max_query_len * group, q.dtype)
    tiles = triton.cdiv(layout.max_query_len * group, tile.height)
    tail, width = (layout.prefix_lens, 0) if layout.tail is None else (layout.tail, layout.tail.shape[1])
    longest = length + width
    window = min(layout.window or longest, longest)
    segments = triton.cdiv(longest - RECENT.value, SEGMENT.value)
    parts = 1 + segments if segments > 1 and batch * tiles * kv_heads < tile.enough else 1
    records = q.new_empty((tokens, heads, parts, dim + _SPARE.value) if parts > 1 else 1, dtype=torch.float32)
    lists = (layout.qo_indptr, layout.max_query_len, layout.prefix_lens, tail, width, window)
    strides = [x.stride()[:2] for x in (q, keys, values, out)]
    irregular = window < longest or width > RECENT.value
    _attend[batch * tiles, kv_heads, parts](
        *(q, keys, values, out, *strides, layout.slots, length, *lists, records, group, tiles),
        *(dim, block_size(q.dtype), irregular, tile.height, tile.abreast, tile.recent_stages),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if parts > 1:
        _merge_parts[batch * layout.max_query_len, heads](
            out, strides[-1], *lists, records, parts, dim, tile.unroll, num_warps=1, enable_fp_fusion=False
        )
