"""Splitting a selection among machines."""

import hashlib
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

from specparity.engine.errors import InputError

MOST_SHARDS = 10_000
SHORTEST_SECONDS = 0.01


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MOST_SHARDS:
        raise InputError(f"--shard {text} is not I/N with 1 <= I <= N <= {MOST_SHARDS}")
    return int(match[1]), int(match[2])


def digest(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:16]


def take_shard(ids: Sequence[str], index: int, count: int, seconds: Mapping[str, float]) -> tuple[str, ...]:
    """One shard's cases. The slowest is dealt first, each to the lightest shard. A new case counts as the median."""
    usual = statistics.median(seconds.values()) if seconds else 1.0
    cost = {id: max(seconds.get(id, usual), SHORTEST_SECONDS) for id in ids}
    loads, owners = [0.0] * count, {}
    for id in sorted(ids, key=lambda id: (-cost[id], id)):
        owners[id] = loads.index(min(loads))
        loads[owners[id]] += cost[id]
    return tuple(id for id in ids if owners[id] == index - 1)
