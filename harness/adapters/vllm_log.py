"""vLLM's graph replays, which `--cudagraph-metrics` prints to its log and shows nowhere else."""

import re
import time
from pathlib import Path

PATIENCE = 30.0
"""Seconds. Two of vLLM's default intervals are 20."""
_STATS = re.compile(r"(Engine \d+|Aggregated): Avg prompt throughput.* Finished: (\d+) reqs")
_ROW = re.compile(r"\| \d+ +\| \d+ +\| (\d+) +\| (\w+) +\| (\d+) +\|")
"""A batch's tokens, its graph's tokens, the padding, the kind of graph, and the number of such steps."""


class GraphLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._start = path.stat().st_size
        """Earlier servers wrote to the same file."""

    def replays(self, finished: int, timeout: float) -> tuple[int, int] | None:
        """All replays and the padded ones, once the log tells of `finished` requests. None if it never does.

        Only full graphs count. Piecewise ones also serve prefill, whose padding says nothing about decoding.
        """
        deadline = time.monotonic() + min(timeout, PATIENCE)
        while not _complete(text := self._text(), finished):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        rows = [(int(padding), int(count)) for padding, kind, count in _ROW.findall(text) if kind == "FULL"]
        return sum(count for _, count in rows), sum(count for padding, count in rows if padding)

    def _text(self) -> str:
        with self._path.open("rb") as file:
            file.seek(self._start)
            return file.read().decode(errors="replace")


def _complete(text: str, finished: int) -> bool:
    """Each interval prints a line and then its table. One more line follows the last busy interval, and so ends it."""
    lines = [(engine, int(count)) for engine, count in _STATS.findall(text)]
    return sum(count for _, count in lines) >= finished and not any(dict(lines).values())
