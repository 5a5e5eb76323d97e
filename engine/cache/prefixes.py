"""Prefix reuse across the target's, the drafter's and the recurrent states' pools."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from specparity.engine.cache.pages import PagePool
from specparity.engine.sequence import Lease, Sequence
from specparity.engine.settings import Settings


def salt(sequence: Sequence) -> bytes:
    """Both caches' contents depend on the adapter: the drafter reads the target's hidden states."""
    return sequence.adapter.identity if sequence.adapter else b""


@dataclass
class Stream:
    """A pool, and the tokens that decide what its blocks hold."""

    pool: PagePool
    shifted: bool = False
    """A block also depends on the token after it."""
    cursors: dict[int, tuple[int, bytes]] = field(default_factory=dict)
    """For each seat, how many of its blocks have been offered, and the last one's key."""

    def keys(self, tokens: list[int], end: int, first: int, previous: bytes) -> Iterator[bytes]:
        """The keys of the whole blocks before position `end`, from block `first` on."""
        size = self.pool.page_size
        for start in range(first * size, end - size + 1, size):
            block = array("q", tokens[start : start + size + self.shifted])
            previous = hashlib.blake2b(previous + block.tobytes(), digest_size=16).digest()
            yield previous

    def prefix_keys(self, sequence: Sequence, end: int) -> list[bytes]:
        return list(self.keys(sequence.tokens, end, 0, salt(sequence)))

    def match(self, sequence: Sequence, end: int) -> int:
        """The longest prefix before `end` of which the pool holds every block."""
        held = takewhile(self.pool.by_key.__contains__, self.keys(sequence.tokens, end, 0, salt(sequence)))
        return sum(self.pool.page_size for _ in held)

    def needed(self, keys: list[bytes]) -> list[bytes | None]:
        return list(keys)

    def attach(self, lease: Lease) -> None:
        keys = self.prefix_keys(lease.sequence, lease.settled)
        self.pool.share(lease.seat, self.needed(keys))
        self.cursors[lease.seat] = len(keys), keys[-1] if keys else salt(lease.sequence)

    def commit(self, lease: Lease) -> None:
        first, previous = self.cursors[lease.seat]
        for index, key in enumerate(self.keys(lease.sequence.tokens, lease.settled, first, previous), first):
            self.pool.publish(lease.seat, index, key, lease.request.id)
            self.cursors[lease.seat] = index + 1, key


class StateStream(Stream):
    """A saved recurrent state stands for all that came before it, so only the last block of a prefix counts."""

    def match(self, sequence: Sequence, end: int) -> int:
        held = [n for n, key in enumerate(self.prefix_keys(sequence, end), 1) if key in self.pool.by_key]
        return max(held, default=0) * self.pool.page_size

    def needed(self, keys: list[bytes]) -> list[bytes | None]:
        return [key if index == len(keys) else None for index, key in enumerate(keys, 1)]


class Caches:
    """Moves all pools together. The states' stream, whose blocks are the longest, comes last."""

    def __init__(self, settings: Settings, streams: list[Stream]) -> None:
        self.settings, self.streams = settings, streams
        self.pools = {stream.pool.name: stream.pool for stream in streams}
        self.last_turns: dict[str, Sequence] = {}

    def hit(self, sequence: Sequence) -> int:
        """A request skips only what every cache backs, and computes at least one row."""
        if not self.settings.prefix_cache or sequence.request.prompt_logprobs:
            return 0
        hit = sequence.prefill_end - 1
        for stream in self.streams:
            hit = stream.match(sequence, hit)
        return hit

    def attach(self, lease: Lease) -> None:
        for stream in self.streams:
            stream.attach(lease)

    def reserve(self, lease: Lease, tokens: int) -> bool:
        if not all(pool.can_reserve(lease.seat, tokens) for pool in self.pools.values()):
            return False
        for pool in self.pools.values():
            pool.reserve(lease.seat, tokens)
        return True

    def may_publish(self, stream: Stream, lease: Lease) -> bool:
        return self.settings.commit_policy == "all_reusable" or lease.settled >= lease.prefill_end

    def commit(self, lease: Lease) -> None:
        if not self.settings.prefix_cache:
            return
        for stream in self.streams:
            if self.may_publish(stream, lease):
                stream.commit(lease)
        if self.settings.commit_policy == "per_conversation" and lease.settled >= lease.prefill_end:
            self.supersede(lease.sequence)

    def supersede(self, turn: Sequence) -> None:
        """Drops what only the conversation's previous turn used."""
        if turn.request.conversation is None or turn.took_its_turn:
            return
        previous = self.last_turns.get(turn.request.conversation, turn)
        self.last_turns[turn.request.conversation], turn.took_its_turn = turn, True
        for stream in self.streams:
            kept = set(stream.prefix_keys(turn, len(turn.tokens) - 1))
            old = [key for key in stream.prefix_keys(previous, len(previous.tokens) - 1) if key not in kept]
            pages = [stream.pool.by_key.get(key, 0) for key in old]
            stream.pool.evict([page for page in pages if page in stream.pool.idle], "superseded")

    def release(self, lease: Lease) -> None:
        for pool in self.pools.values():
            pool.release(lease.seat)
