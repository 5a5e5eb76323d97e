"""How a tile of attention reaches its keys. A tile holds consecutive tokens of one request, at one KV head.

A tail of up to `RECENT` keys leaves the body inside the prefix, so the whole tile reads the body once. Where a step
has no key for a position, a key that is seen stands in and its score is hidden: an unseen slot is never loaded.
"""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from specparity.kernels.triton_softmax import (
    RECENT,
    SEGMENT,
    State,
    absorb,
    absorb_recent,
    close,
    empty,
    hide,
    merge,
)

_FAR = tl.constexpr(1 << 30)
"""Past every position."""


class Lists(NamedTuple):
    """The parts of a `Layout` that are indexed by token."""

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


class Spans(NamedTuple):
    """Each is [tokens]. A token sees the logical positions from `first` to `end`, and its tail begins at `prefix`."""

    token: tl.tensor
    first: tl.tensor
    prefix: tl.tensor
    end: tl.tensor


@triton.jit
def find_spans(lists: Lists, token: tl.tensor) -> Spans:
    prefix = tl.load(lists.prefix_lens + token).to(tl.int32)
    depth = tl.full(token.shape, lists.width, tl.int32)
    for start in tl.range(0, lists.width, 8, num_stages=1):
        columns = start + tl.arange(0, 8)[None, :]
        entries = tl.load(lists.tail + token[:, None] * lists.width + columns, columns < lists.width, -1)
        depth = tl.minimum(depth, tl.min(tl.where(entries < 0, columns, lists.width), 1))
    return Spans(token, tl.maximum(prefix + depth - lists.window, 0), prefix, prefix + depth)


@triton.jit
def load_vectors(base: tl.tensor, offsets: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Padded with zeros to a width that a matrix instruction takes."""
    columns = tl.arange(0, max(16, triton.next_power_of_2(dim)))[None, :]
    return tl.load(base + columns + offsets[:, None], columns < dim, 0.0)


@triton.jit
def uniform(x: tl.tensor) -> tl.tensor:
    """A scalar that is at least 0, as the result of a whole warp's reduction.

    The assembler then knows that a branch on it does not diverge, which shortens the loops that follow.
    """
    return tl.max(tl.where(tl.arange(0, 32) == 0, x, 0))


@triton.jit
def _by_row(x: tl.tensor, q: tl.tensor) -> tl.tensor:
    """[tokens] -> [rows, 1]"""
    if x.shape[0] > 1:
        x = x[:, None].broadcast_to(x.shape[0], q.shape[0] // x.shape[0]).reshape(q.shape[0])
    return x[:, None]


@triton.jit
def _visit(q: tl.tensor, pages: Pages, slots: tl.tensor, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores and the values of some slots. A slot's number has 32 bits and its offset 64."""
    slots = slots.to(tl.int32).to(tl.int64)
    keys = load_vectors(pages.key_cache, slots * pages.key_stride, dim)
    values = load_vectors(pages.value_cache, slots * pages.value_stride, dim)
    return tl.dot(q, keys.T, input_precision="ieee"), values


@triton.jit
def _look_up(lists: Lists, pages: Pages, token: tl.tensor, prefix: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The slots at logical positions of a token's list."""
    entries = tl.load(lists.tail + token * lists.width + (positions - prefix), positions >= prefix)
    return tl.load(pages.slots + tl.where(positions < prefix, positions, entries)).to(tl.int32)


@triton.jit
def walk_recent(
    q: tl.tensor,
    lists: Lists,
    pages: Pages,
    spans: Spans,
    count: tl.tensor,
    dim: tl.constexpr,
    abreast: tl.constexpr,
) -> State:
    """Takes the tile's first `count` tokens, `abreast` in a step."""
    tokens: tl.constexpr = spans.token.shape[0]
    back = tl.arange(0, RECENT)[None, :] - RECENT
    positions = tl.maximum(spans.end[:, None] + back, spans.first[:, None])
    table = _look_up(lists, pages, spans.token[:, None], spans.prefix[:, None], positions).reshape(tokens * RECENT)
    visible = back >= _by_row(spans.first - spans.end, q)
    owner = tl.arange(0, q.shape[0]) // (q.shape[0] // tokens)
    state = empty(q)
    for lead in tl.range(0, count, abreast, num_stages=1 if abreast == 1 else None):
        # The index wraps because Triton's pipeline runs this ahead, past the last step.
        slots = tl.gather(table, (lead * RECENT + tl.arange(0, abreast * RECENT)) % (tokens * RECENT), 0)
        scores, values = _visit(q, pages, slots, dim)
        own = owner[:, None, None] == lead + tl.arange(0, abreast)[None, :, None]
        state = absorb_recent(state, scores, values, own, visible, dim)
    return state


@triton.jit
def _prefix_slots(pages: Pages, positions: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.load(pages.slots + tl.minimum(tl.maximum(positions, low), tl.maximum(high - 1, 0))).to(tl.int32)


@triton.jit
def _pick(column: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(chosen, column, 0))


@triton.jit
def walk_body(
    closed: State,
    q: tl.tensor,
    lists: Lists,
    pages: Pages,
    spans: Spans,
    low: tl.tensor,
    high: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    irregular: tl.constexpr,
) -> State:
    """Merges the segments between positions `low` and `high` into `closed`.

    Only an `irregular` layout, one with a window or a long tail, has blocks that the tile cannot share.
    """
    first, stop = spans.first, spans.end - RECENT
    has_body, earliest_stop, latest_first = stop > first, tl.min(stop), tl.max(first)
    high = tl.minimum(high, _pick(stop, has_body))
    shared = high
    if irregular:
        low = tl.maximum(low, tl.min(tl.where(has_body, first, _FAR)))
        earliest_tail = tl.min(tl.where(stop > spans.prefix, spans.prefix, _FAR))
        shared = tl.minimum(high, earliest_tail // block * block)
        # Windows that do not meet may have slots between them that nobody sees.
        shared = tl.where((low >= high) | (latest_first > tl.maximum(earliest_stop, 0)), 0, shared)
    begin, shared = low // block * block, uniform(shared)

    current = empty(q)
    # Slots are loaded a step ahead by hand: Triton's own pipelining of them costs shared memory and branches.
    ahead = _prefix_slots(pages, begin + tl.arange(0, block), low, shared)
    for start in range(begin, shared, block):
        if (start % SEGMENT.value == 0) & (start > begin):
            closed, current = merge(closed, close(current)), empty(q)
        positions = start + tl.arange(0, block)
        scores, values = _visit(q, pages, ahead, dim)
        ahead = _prefix_slots(pages, positions + block, low, shared)
        if irregular and start < latest_first:
            scores = hide(scores, positions[None, :] >= _by_row(first, q))
        if start + block > earliest_stop:
            scores = hide(scores, positions[None, :] < _by_row(stop, q))
        current = absorb(current, scores, values, dim)

    if irregular:
        for start in tl.range(tl.maximum(begin, tl.cdiv(shared, block) * block), high, block, num_stages=1):
            if start % SEGMENT.value == 0:
                closed, current = merge(closed, close(current)), empty(q)
            positions = start + tl.arange(0, block)
            busy = has_body & (first < start + block) & (stop > start)
            for token in tl.range(
                tl.min(tl.where(busy, spans.token, _FAR)), _pick(spans.token + 1, busy), num_stages=1
            ):
                own = spans.token == token
                own_first, own_stop = _pick(first, own), _pick(stop, own)
                inside = tl.maximum(tl.minimum(positions, own_stop - 1), own_first)
                scores, values = _visit(q, pages, _look_up(lists, pages, token, _pick(spans.prefix, own), inside), dim)
                seen = (positions >= own_first) & (positions < own_stop)
                current = absorb(current, hide(scores, _by_row(own, q) & seen[None, :]), values, dim)
    return merge(closed, close(current))
