"""Splitting a selection among machines."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import CaseId

MOST_SHARDS = 10_000
SHORTEST_SECONDS = 0.01


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MOST_SHARDS:
        raise InputError(f"--shard {text} is not I/N with 1 <= I <= N <= {MOST_SHARDS}")
    return int(match[1]), int(match[2])


def digest(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()[:16]


def take_shard(
    ids: Sequence[str], index: int, count: int, seconds: Mapping[str, float], server_axes: Collection[str] = ()
) -> tuple[str, ...]:
    """One shard's cases. The slowest is dealt first, each to the lightest shard. A new case counts as the median.

    Cases that agree in `server_axes` share a server, and stay together so that it starts in one shard only.
    """
    usual = statistics.median(seconds.values()) if seconds else 1.0
    groups = {id: _server(id, server_axes) if server_axes else id for id in ids}
    cost: dict[str, float] = defaultdict(float)
    for id, group in groups.items():
        cost[group] += max(seconds.get(id, usual), SHORTEST_SECONDS)
    loads, owners = [0.0] * count, {}
    for group in sorted(cost, key=lambda group: (-cost[group], group)):
        owners[group] = loads.index(min(loads))
        loads[owners[group]] += cost[group]
    return tuple(id for id in ids if owners[groups[id]] == index - 1)


def _server(id: str, server_axes: Collection[str]) -> str:
    return ",".join(sorted(axis for axis in CaseId.parse(id).axes if axis.partition("=")[0] in server_axes))
