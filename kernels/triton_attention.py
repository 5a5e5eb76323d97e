"""Paged attention over prefixes and tails: which program visits which keys.

A tile holds consecutive (token, head) rows of one request and one KV head. It reads the blocks that its tokens have
in common once, and the others once a token. Nothing chosen here changes a bit: `triton_softmax` fixes the sums.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specparity.kernels.interface import Layout
from specparity.kernels.triton_softmax import BLOCK, FLOOR, SEGMENT, State, absorb, empty, finish, merge, score

_FAR = tl.constexpr(1 << 30)
"""Past every position."""


@triton.jit
def _rows(
    qo_indptr: tl.tensor, request: tl.tensor, rows: tl.tensor, group: tl.tensor, max_query_len: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the query head of each of a request's `rows`, and whether the layout covers it."""
    token = tl.load(qo_indptr + request) + rows // group
    live = (token < tl.load(qo_indptr + request + 1)) & (rows < max_query_len * group)
    return token, tl.program_id(1) * group + rows % group, live


@triton.jit
def _extents(
    prefix_lens: tl.tensor, tail: tl.tensor, width: tl.tensor, window: tl.tensor, token: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The logical positions at which each row's keys begin, pass from prefix to tail, and end."""
    prefix = tl.load(prefix_lens + token, live, 0).to(tl.int32)
    depth = tl.where(live, width, 0)
    for start in tl.range(0, width, 16, num_stages=1):
        columns = start + tl.arange(0, 16)[None, :]
        entries = tl.load(tail + token[:, None] * width + columns, live[:, None] & (columns < width), -1)
        depth = tl.minimum(depth, tl.min(tl.where(entries < 0, columns, width), 1))
    return tl.where(live, tl.maximum(prefix + depth - window, 0), _FAR), prefix, prefix + depth


@triton.jit
def _vectors(
    base: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, dim: tl.constexpr, padded_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to one head's vector at each offset, and their mask."""
    columns = tl.arange(0, padded_dim)[None, :]
    return base + offsets[:, None] + columns, wanted[:, None] & (columns < dim)


@triton.jit
def _load(
    cache: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, dim: tl.constexpr, padded_dim: tl.constexpr
) -> tl.tensor:
    pointers, mask = _vectors(cache, offsets, wanted, dim, padded_dim)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(base: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, dim: tl.constexpr, vectors: tl.tensor) -> None:
    pointers, mask = _vectors(base, offsets, wanted, dim, vectors.shape[1])
    tl.store(pointers, vectors, mask)


@triton.jit(
    do_not_specialize=["group", "max_query_len", "width", "window", "length", "tiles", "splits"],
    do_not_specialize_on_alignment=["slots", "qo_indptr", "prefix_lens", "tail"],
)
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
    prefix_lens: tl.tensor,
    tail: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    max_query_len: tl.tensor,
    group: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    scale: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    tile_rows: tl.constexpr,
    abreast: tl.constexpr,
    tail_stages: tl.constexpr,
    folds: tl.constexpr,
) -> None:
    """One tile over one segment, or over all of them if `splits` is 1."""
    request, kv_head = tl.program_id(0) // tiles, tl.program_id(1).to(tl.int64)
    top = tl.program_id(0) % tiles * tile_rows
    rows = top + tl.arange(0, tile_rows)
    token, head, live = _rows(qo_indptr, request, rows, group, max_query_len)
    query = _load(q, token * q_strides[0] + head.to(tl.int64) * q_strides[1], live, dim, padded_dim)
    first, prefix, end = _extents(prefix_lens, tail, width, window, token, live)
    slots += request.to(tl.int64) * length
    keys += kv_head * key_strides[1]
    values += kv_head * value_strides[1]

    low = tl.maximum(tl.min(first), tl.program_id(2) * SEGMENT)
    high = tl.minimum(tl.max(end), tl.where(splits > 1, (tl.program_id(2) + 1) * SEGMENT, _FAR))
    if low >= high:
        return
    # Sharing stops at the first block with a tail in it. Windows that do not meet may have unseen slots between them.
    shared = tl.min(tl.where(end > prefix, prefix // BLOCK * BLOCK, _FAR))
    latest_first, earliest_end = tl.max(end) - window, tl.min(tl.where(live, end, _FAR))
    shared = tl.where(latest_first > earliest_end, 0, tl.minimum(shared, tl.cdiv(high, BLOCK) * BLOCK))
    begin = low // BLOCK * BLOCK

    closed, current = empty(tile_rows, padded_dim), empty(tile_rows, padded_dim)
    for start in range(begin, shared, BLOCK):
        if folds and start % SEGMENT.value == 0:
            closed, current = merge(closed, current), empty(tile_rows, padded_dim)
        positions = start + tl.arange(0, BLOCK)
        seen = (positions >= low) & (positions < high)
        slot = tl.load(slots + positions, seen, 0)
        k = _load(keys, slot * key_strides[0], seen, dim, padded_dim)
        v = _load(values, slot * value_strides[0], seen, dim, padded_dim)
        scores = score(query, k, scale)
        if (start < latest_first) | (start + BLOCK > earliest_end):
            visible = (positions[None, :] >= first[:, None]) & (positions[None, :] < end[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        current = absorb(current, scores, v)

    for start in tl.range(tl.maximum(begin, shared), high, BLOCK, num_stages=1):
        if folds and start % SEGMENT.value == 0:
            closed, current = merge(closed, current), empty(tile_rows, padded_dim)
        place = start + tl.arange(0, BLOCK)[None, :]
        sees = (place >= first[:, None]) & (place < end[:, None])
        depth = place - prefix[:, None]
        entry = tl.load(tail + token[:, None] * width + depth, sees & (depth >= 0), 0)
        blocks = tl.load(slots + tl.where(depth >= 0, entry, place), sees, -1).to(tl.int32).reshape(tile_rows * BLOCK)
        busy = (first < start + BLOCK) & (end > start)
        owner = rows // group
        lane = tl.arange(0, abreast * BLOCK)
        for lead in tl.range(
            tl.min(tl.where(busy, owner, _FAR)), tl.max(tl.where(busy, owner + 1, 0)), abreast, num_stages=tail_stages
        ):
            lane_owner = lead + lane // BLOCK
            row = tl.maximum(lane_owner * group - top, 0)
            own_slot = tl.gather(blocks, tl.minimum(row, tile_rows - 1) * BLOCK + lane % BLOCK, 0).to(tl.int64)
            wanted = (own_slot >= 0) & (row < tile_rows)
            own_k = _load(keys, own_slot * key_strides[0], wanted, dim, padded_dim)
            own_v = _load(values, own_slot * value_strides[0], wanted, dim, padded_dim)
            at = start + lane[None, :] % BLOCK
            mine = (owner[:, None] == lane_owner[None, :]) & (at >= first[:, None]) & (at < end[:, None])
            current = absorb(current, tl.where(mine, score(query, own_k, scale), float("-inf")), own_v)

    state = merge(closed, current) if folds else current
    if splits > 1:
        record = _record(token, head, group, splits, tl.program_id(2), padded_dim)
        _store(partials, record, live, padded_dim, state.weighted)
        tl.store(partials + record + padded_dim, state.peak, live)
        tl.store(partials + record + padded_dim + 1, state.total, live)
    else:
        _store(out, token * out_strides[0] + head.to(tl.int64) * out_strides[1], live, dim, finish(state))


@triton.jit
def _record(
    token: tl.tensor, head: tl.tensor, group: tl.tensor, splits: tl.tensor, segment: tl.tensor, padded_dim: tl.constexpr
) -> tl.tensor:
    """Where a row's state for one segment lies: the weighted sum, the peak, the total, and padding to 32 bytes."""
    return ((token * tl.num_programs(1) * group + head) * splits + segment) * (padded_dim + 8)


@triton.jit(
    do_not_specialize=["group", "max_query_len", "width", "window", "tiles", "splits"],
    do_not_specialize_on_alignment=["qo_indptr", "prefix_lens", "tail"],
)
def _merge_segments(
    out: tl.tensor,
    out_strides: tl.tuple,
    qo_indptr: tl.tensor,
    prefix_lens: tl.tensor,
    tail: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    max_query_len: tl.tensor,
    group: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    rows = tl.program_id(0) % tiles * tile_rows + tl.arange(0, tile_rows)
    token, head, live = _rows(qo_indptr, tl.program_id(0) // tiles, rows, group, max_query_len)
    first, _, end = _extents(prefix_lens, tail, width, window, token, live)
    state = empty(tile_rows, padded_dim)
    for lead in range(tl.min(first) // SEGMENT, tl.cdiv(tl.max(end), SEGMENT), 8):
        # Unrolled, so that the loads are in flight together.
        for step in tl.static_range(8):
            segment = lead + step
            seen = (first < (segment + 1) * SEGMENT) & (end > segment * SEGMENT)
            record = _record(token, head, group, splits, segment, padded_dim)
            peak = tl.load(partials + record + padded_dim, seen, FLOOR)
            total = tl.load(partials + record + padded_dim + 1, seen, 0.0)
            state = merge(state, State(peak, total, _load(partials, record, seen, padded_dim, padded_dim)))
    _store(out, token * out_strides[0] + head.to(tl.int64) * out_strides[1], live, dim, finish(state))


@dataclass(frozen=True)
class Tile:
    rows: int
    abreast: int
    """How many tokens' own blocks one step takes."""
    warps: int
    stages: int
    tail_stages: int
    enough: int | None
    """So many tiles fill the device without a split."""


def _choose_tile(rows: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(16, 1, 4, 3, 1, 512)
    return Tile(16, 1, 1, 5, 1, None) if rows <= 16 else Tile(64, 4, 4, 7, 2, 128)


def attention(q: Tensor, keys: Tensor, values: Tensor, layout: Layout, out: Tensor) -> None:
    (total, heads, dim), kv_heads, (batch, length) = q.shape, keys.shape[1], layout.slots.shape
    group, padded_dim = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    rows = layout.max_query_len * group
    tile = _choose_tile(rows, q.dtype)
    tiles = triton.cdiv(rows, tile.rows)
    width = 0 if layout.tail is None else layout.tail.shape[1]
    splits = (
        1
        if tile.enough is not None and batch * tiles * kv_heads >= tile.enough
        else triton.cdiv(length + width, SEGMENT.value)
    )
    partials = q.new_empty(total * heads * splits * (padded_dim + 8) if splits > 1 else 1, dtype=torch.float32)
    tail = layout.prefix_lens if layout.tail is None else layout.tail
    window = min(layout.window or length + width, length + width)
    lists = (layout.qo_indptr, layout.prefix_lens, tail, width, window, layout.max_query_len, group, partials)
    strides = [x.stride()[:2] for x in (q, keys, values, out)]
    _attend[batch * tiles, kv_heads, splits](
        *(q, keys, values, out, *strides, layout.slots, length, *lists, tiles, splits),
        *(dim**-0.5, dim, padded_dim, tile.rows, tile.abreast, tile.tail_stages, tile.enough is not None),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if splits > 1:
        tiles = triton.cdiv(rows, 4)
        _merge_segments[batch * tiles, kv_heads](
            out, strides[-1], *lists, tiles, splits, dim, padded_dim, 4, enable_fp_fusion=False
        )
