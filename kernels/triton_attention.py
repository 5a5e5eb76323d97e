"""Paged attention: how the work is dealt out to programs. No choice made here changes a bit.

A program either takes its tile through all of its keys, or through one part of them: part 0 is the recent keys, and
part 1 + i is segment i. A second kernel then merges the parts, in the order in which one program would have.
"""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from specparity.kernels.interface import Layout
from specparity.kernels.triton_launch import await_turn, early_start, is_hopper
from specparity.kernels.triton_softmax import FLOOR, RECENT, SEGMENT, State, block_size, close, empty, finish, merge
from specparity.kernels.triton_walk import Lists, Pages, find_spans, load_vectors, uniform, walk_body, walk_recent

_LAYOUT = ["slots", "length", "qo_indptr", "max_query_len", "prefix_lens", "tail", "width", "window"]
_SPARE = tl.constexpr(8)
"""A part's record is the weighted sum, then the peak and the total, padded to a whole memory sector."""
_UNROLL = tl.constexpr(8)
"""So many records are loaded together."""


@triton.jit
def _find_tokens(
    qo_indptr: tl.tensor, max_query_len: tl.tensor, tokens: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's request, its first token, and how many of its `tokens` the layout covers."""
    tiles = tl.cdiv(max_query_len, tokens)
    request, skipped = tl.program_id(0) // tiles, tl.program_id(0) % tiles * tokens
    begin, end = tl.load(qo_indptr + request).to(tl.int32), tl.load(qo_indptr + request + 1).to(tl.int32)
    return request.to(tl.int64), begin + skipped, tl.minimum(tl.minimum(end - begin, max_query_len) - skipped, tokens)


@triton.jit
def _store_vectors(
    base: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, vectors: tl.tensor, dim: tl.constexpr
) -> None:
    columns = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(base + columns + offsets[:, None], vectors, wanted[:, None] & (columns < dim))


@triton.jit(do_not_specialize=_LAYOUT)
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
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
    key_strides: tl.constexpr,
    value_strides: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    block: tl.constexpr,
    irregular: tl.constexpr,
    tokens: tl.constexpr,
    lanes: tl.constexpr,
    abreast: tl.constexpr,
    early: tl.constexpr,
) -> None:
    """The grid is (requests * tiles, KV heads, parts). A token has `lanes` rows, of which `group` are query heads."""
    await_turn(early)
    request, top, count = _find_tokens(qo_indptr, max_query_len, tokens)
    if count <= 0:
        return
    kv_head, part, parts = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    # Rows past the last token or head repeat it, and are not stored.
    owner, lane = tl.arange(0, tokens * lanes) // lanes, tl.arange(0, tokens * lanes) % lanes
    token, head = (top + tl.minimum(owner, count - 1)).to(tl.int64), kv_head * group + tl.minimum(lane, group - 1)
    live = (owner < count) & (lane < group)
    query = load_vectors(q, token * q_strides[0] + head * q_strides[1], dim)
    lists = Lists(prefix_lens, tail, width, window)
    spans = find_spans(lists, (top + tl.minimum(tl.arange(0, tokens), count - 1)).to(tl.int64))
    low = tl.maximum(part - 1, 0) * SEGMENT
    if low >= uniform(tl.max(spans.end)):
        return

    keys, values = keys + kv_head * key_strides[1], values + kv_head * value_strides[1]
    pages = Pages(slots + request * length, keys, key_strides[0], values, value_strides[0])
    state = empty(query, 1)
    if part == 0:
        state = close(walk_recent(query, lists, pages, spans, count, dim, abreast))
    if (parts == 1) | (part > 0):
        high = tl.where(parts == 1, length + width, low + SEGMENT)
        state = walk_body(state, query, lists, pages, spans, low, high, dim, block, irregular)

    if parts == 1:
        _store_vectors(out, token * out_strides[0] + head * out_strides[1], live, finish(state), dim)
    else:
        record = ((token * tl.num_programs(1) * group + head) * parts + part) * (dim + _SPARE)
        _store_vectors(records, record, live, state.weighted, dim)
        _store_vectors(records + dim, record, live, state.peak[:, None], 1)
        _store_vectors(records + dim + 1, record, live, state.total, 1)


@triton.jit
def _load_state(record: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> State:
    columns = tl.arange(0, triton.next_power_of_2(dim))[None, :]
    peak, total = tl.load(record + dim, wanted, FLOOR), tl.load(record + dim + 1, wanted, 0.0)
    return State(peak[None], total[None, None], tl.load(record + columns, columns < tl.where(wanted, dim, 0), 0.0))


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
    early: tl.constexpr,
) -> None:
    """The grid is (requests * max_query_len, heads)."""
    _, top, count = _find_tokens(qo_indptr, max_query_len, 1)
    if count <= 0:
        return
    token, head = top.to(tl.int64), tl.program_id(1).to(tl.int64)
    spans = find_spans(Lists(prefix_lens, tail, width, window), token[None])
    records += (token * tl.num_programs(1) + head) * parts * (dim + _SPARE)
    segments = tl.cdiv(tl.max(spans.end) - RECENT, SEGMENT)
    if early:  # The layout was ready before `_attend` began, and only the records are not.
        gdc_wait()
    state = _load_state(records, True, dim)
    for lead in range(tl.min(spans.first) // SEGMENT, segments, _UNROLL):
        for step in tl.static_range(_UNROLL):
            state = merge(state, _load_state(records + (1 + lead + step) * (dim + _SPARE), lead + step < segments, dim))
    _store_vectors(out, (token * out_strides[0] + head * out_strides[1])[None], count[None] > 0, finish(state), dim)


@dataclass(frozen=True)
class _Tile:
    tokens: int
    lanes: int
    """The rows of one token."""
    abreast: int
    """The tokens whose recent keys one step takes."""
    warps: int
    stages: int
    enough: int
    """So many tiles fill the device without being split into parts."""


def _choose_tile(q: Tensor, kv_heads: int, layout: Layout) -> _Tile:
    lanes = triton.next_power_of_2(q.shape[1] // kv_heads)
    if q.dtype == torch.float32:
        return _Tile(max(1, 16 // lanes), lanes, abreast=1, warps=4, stages=3, enough=512)
    stages = 3 if is_hopper(q.device) else 2
    if layout.max_query_len > 1 and lanes <= 16:
        return _Tile(64 // lanes, lanes, abreast=4, warps=4, stages=stages, enough=128)
    # With fewer stages, more programs fit in shared memory at once.
    stages = 2 if len(layout.slots) * kv_heads > 384 else stages
    return _Tile(1, max(4, lanes), abreast=1, warps=2, stages=stages, enough=160)


def attention(q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    (rows, heads, dim), kv_heads, (batch, length) = q.shape, keys.shape[1], layout.slots.shape
    group, tile = heads // kv_heads, _choose_tile(q, kv_heads, layout)
    tiles = batch * triton.cdiv(layout.max_query_len, tile.tokens)
    tail, width = (layout.prefix_lens, 0) if layout.tail is None else (layout.tail, layout.tail.shape[1])
    longest = length + width
    window = min(layout.window or longest, longest)
    segments = triton.cdiv(longest - RECENT.value, SEGMENT.value)
    parts = 1 + segments if segments > 1 and tiles * kv_heads < tile.enough else 1
    records = q.new_empty((rows, heads, parts, dim + _SPARE.value) if parts > 1 else 1, dtype=torch.float32)
    lists = (layout.qo_indptr, layout.max_query_len, layout.prefix_lens, tail, width, window)
    irregular = window < longest or width > RECENT.value
    _attend[tiles, kv_heads, parts](
        *(q, keys, values, out, q.stride()[:2], out.stride()[:2], layout.slots, length, *lists, records),
        *(keys.stride()[:2], values.stride()[:2], group, dim, block_size(q.dtype), irregular),
        *(tile.tokens, tile.lanes, tile.abreast),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
        **early_start(q.device),
    )
    if parts > 1:
        _merge_parts[batch * layout.max_query_len, heads](
            *(out, out.stride()[:2], *lists, records, parts, dim),
            num_warps=1,
            enable_fp_fusion=False,
            **early_start(q.device),
        )
