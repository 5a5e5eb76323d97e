"""How a tile of attention reaches its keys. A tile holds consecutive (token, head) rows of one request and KV head.

A tail of up to `RECENT` keys leaves the body inside the prefix, so the whole tile reads the body once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from specparity.kernels.triton_softmax import RECENT, SEGMENT, State, absorb, empty, hide, merge, score

_FAR = tl.constexpr(1 << 30)
"""Past every position."""


class Lists(NamedTuple):
    """A `Layout`, less its slots."""

    qo_indptr: tl.tensor
    max_query_len: tl.tensor
    prefix_lens: tl.tensor
    tail: tl.tensor
    width: tl.tensor
    window: tl.tensor


class Pages(NamedTuple):
    """One request's slots, and the caches at one KV head."""

    slots: tl.tensor
    key_cache: tl.tensor
    key_stride: tl.tensor
    value_cache: tl.tensor
    value_stride: tl.tensor


class Rows(NamedTuple):
    """Each is [rows]. A row sees the logical positions from `first` to `end`, and its tail begins at `prefix`."""

    token: tl.tensor
    live: tl.tensor
    first: tl.tensor
    prefix: tl.tensor
    end: tl.tensor


@triton.jit
def find_rows(lists: Lists, request: tl.tensor, owner: tl.tensor) -> Rows:
    """`owner` counts each row's token from the request's first. A row that the layout does not cover sees nothing."""
    token = tl.load(lists.qo_indptr + request) + owner
    live = (token < tl.load(lists.qo_indptr + request + 1)) & (owner < lists.max_query_len)
    prefix = tl.load(lists.prefix_lens + token, live, 0).to(tl.int32)
    depth = tl.where(live, lists.width, 0)
    for start in tl.range(0, lists.width, 8, num_stages=1):
        columns = start + tl.arange(0, 8)[None, :]
        entries = tl.load(
            lists.tail + token[:, None] * lists.width + columns, live[:, None] & (columns < lists.width), -1
        )
        depth = tl.minimum(depth, tl.min(tl.where(entries < 0, columns, lists.width), 1))
    return Rows(token, live, tl.maximum(prefix + depth - lists.window, 0), prefix, prefix + depth)


@triton.jit
def load_vectors(base: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Padded with zeros to a width that a matrix instruction takes."""
    columns = tl.arange(0, max(16, triton.next_power_of_2(dim)))[None, :]
    return tl.load(base + offsets[:, None] + columns, wanted[:, None] & (columns < dim), 0.0)


@triton.jit
def _visit(q: tl.tensor, pages: Pages, slot: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> tl.tuple:
    """The scores and the values of some slots. A slot's number has 32 bits and its offset 64."""
    slot = slot.to(tl.int32).to(tl.int64)
    keys = load_vectors(pages.key_cache, slot * pages.key_stride, wanted, dim)
    values = load_vectors(pages.value_cache, slot * pages.value_stride, wanted, dim)
    return score(q, keys, dim), values


@triton.jit
def _look_up(
    lists: Lists, pages: Pages, token: tl.tensor, prefix: tl.tensor, positions: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The slots at logical positions of a token's list, or -1 where none is wanted."""
    entries = tl.load(lists.tail + token * lists.width + (positions - prefix), wanted & (positions >= prefix))
    return tl.load(pages.slots + tl.where(positions < prefix, positions, entries), wanted, -1)


@triton.jit
def walk_recent(
    q: tl.tensor,
    lists: Lists,
    pages: Pages,
    rows: Rows,
    top: tl.tensor,
    group: tl.tensor,
    dim: tl.constexpr,
    abreast: tl.constexpr,
    stages: tl.constexpr,
) -> State:
    """Each step lays the recent keys of `abreast` tokens side by side. `top` is the tile's first row."""
    height: tl.constexpr = q.shape[0]
    positions = rows.end[:, None] - RECENT + tl.arange(0, RECENT)[None, :]
    table = _look_up(
        lists, pages, rows.token[:, None], rows.prefix[:, None], positions, positions >= rows.first[:, None]
    )
    table = table.to(tl.int32).reshape(height * RECENT)
    owner, lane = (top + tl.arange(0, height)) // group, tl.arange(0, abreast * RECENT)
    state = empty(height, q.shape[1])
    for lead in tl.range(top // group, tl.max(tl.where(rows.live, owner + 1, 0)), abreast, num_stages=stages):
        lane_owner = lead + lane // RECENT
        row = tl.maximum(lane_owner * group - top, 0)
        slot = tl.gather(table, tl.minimum(row, height - 1) * RECENT + lane % RECENT, 0)
        wanted = (slot >= 0) & (row < height)
        scores, values = _visit(q, pages, slot, wanted, dim)
        state = absorb(state, hide(scores, owner[:, None] == tl.where(wanted, lane_owner, -1)[None, :]), values)
    return state


@triton.jit
def _pick(column: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(chosen, column, 0))


@triton.jit
def walk_body(
    closed: State,
    q: tl.tensor,
    lists: Lists,
    pages: Pages,
    rows: Rows,
    low: tl.tensor,
    high: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    irregular: tl.constexpr,
) -> State:
    """Merges the segments between positions `low` and `high` into `closed`.

    Only an `irregular` layout, one with a window or a long tail, has blocks that the tile cannot share.
    """
    stop = rows.end - RECENT
    has_body = stop > rows.first
    high = tl.minimum(high, tl.max(tl.where(has_body, stop, 0)))
    earliest_stop = tl.min(tl.where(rows.live, stop, _FAR))
    latest_first, shared = 0, high
    if irregular:
        low = tl.maximum(low, tl.min(tl.where(has_body, rows.first, _FAR)))
        latest_first = tl.max(rows.first)
        shared = (
            tl.minimum(tl.cdiv(high, block), tl.min(tl.where(stop > rows.prefix, rows.prefix, _FAR)) // block) * block
        )
        # Windows that do not meet may have slots between them that nobody sees.
        shared = tl.where((low >= high) | (latest_first > tl.maximum(earliest_stop, 0)), 0, shared)
    begin = low // block * block

    current = empty(q.shape[0], q.shape[1])
    for start in range(begin, shared, block):
        if start % SEGMENT.value == 0:
            closed, current = merge(closed, current), empty(q.shape[0], q.shape[1])
        positions = start + tl.arange(0, block)
        # A slot that some row sees stands in for those that none does, which is cheaper than masking each load.
        slot = tl.load(pages.slots + tl.minimum(tl.maximum(positions, low), high - 1))
        scores, values = _visit(q, pages, slot, tl.full([block], True, tl.int1), dim)
        if (start < latest_first) | (start + block > earliest_stop):
            scores = hide(scores, (positions[None, :] >= rows.first[:, None]) & (positions[None, :] < stop[:, None]))
        current = absorb(current, scores, values)

    if irregular:
        for start in tl.range(tl.maximum(begin, shared), high, block, num_stages=1):
            if start % SEGMENT.value == 0:
                closed, current = merge(closed, current), empty(q.shape[0], q.shape[1])
            busy = has_body & (rows.first < start + block) & (stop > start)
            for token in tl.range(tl.min(tl.where(busy, rows.token, _FAR)), _pick(rows.token + 1, busy), num_stages=1):
                own, positions = rows.token == token, start + tl.arange(0, block)
                seen = (positions >= _pick(rows.first, own)) & (positions < _pick(stop, own))
                slot = _look_up(lists, pages, token, _pick(rows.prefix, own), positions, seen)
                scores, values = _visit(q, pages, slot, seen, dim)
                current = absorb(current, hide(scores, own[:, None] & seen[None, :]), values)
    return merge(closed, current)
