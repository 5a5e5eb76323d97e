"""Reads the records that a probe writes while its server runs. docs/probes.md has the format."""

import base64
import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from specparity.engine.trace import (
    Admitted,
    Captured,
    Decoded,
    Dispatched,
    DraftTree,
    Event,
    GraphKey,
    GraphKind,
    Prefilled,
    Released,
    Sealed,
    Trace,
)
from specparity.harness.core.verdicts import Unsupported

KIND, SCHEMA = "specparity trace", 1
PATIENCE = 10.0
"""Seconds for a request's last record to follow its answer."""


Record = Mapping[str, Any]
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class TraceFiles:
    """Follows the newest trace file of a folder, which may also hold those of earlier servers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}
        self._problem = ""
        self.showed_graphs = False

    def take(self, ids: Collection[str]) -> list[Record]:
        """The records since the last call, once these requests have ended."""
        deadline, records, running = time.monotonic() + PATIENCE, [], set(ids)
        while not self._problem:
            try:
                for record in self._new_records():
                    records.append(record)
                    self.showed_graphs |= record.get("event") == "captured"
                    if record.get("event") == "released" and record["reason"] != "preempted":
                        running.discard(record["request"])
                    _refuse_problem(record)
            except Unsupported as problem:
                self._problem = str(problem)
            except (*_DAMAGE, OSError) as error:
                self._problem = f"the trace in {self._folder} cannot be read: {type(error).__name__}: {error}"
            else:
                if not running:
                    return records
                if time.monotonic() > deadline:
                    self._problem = "the trace has no whole line that releases a request which was answered"
                time.sleep(0.005)
        raise Unsupported(self._problem)

    def _new_records(self) -> Iterator[Record]:
        path = max(self._folder.glob("trace-*.jsonl"), key=lambda path: path.stat().st_mtime, default=None)
        if path is None:
            raise Unsupported("the probe was not loaded: the server must get its PYTHONPATH and SPECPARITY_TRACE")
        with path.open("rb") as file:
            file.seek(start := self._read.get(path, 0))
            whole_lines = file.read().rpartition(b"\n")[0]
        self._read[path] = start + len(whole_lines)
        for line in filter(bytes.strip, whole_lines.split(b"\n")):
            try:
                yield json.loads(line)
            except ValueError as error:
                raise Unsupported(f"{path} cannot be read: the line {line[:40]!r} is not JSON: {error}") from error


class TraceReader:
    """Turns one engine's records into traces. It keeps the events of start-up, which belong to every run."""

    def __init__(self) -> None:
        self._start_up: list[Event] = []

    def read(self, records: Iterable[Record]) -> Trace:
        events = list(self._start_up)
        try:
            for record in records:
                _refuse_problem(record)
                events += filter(None, [_event(record)])
        except _DAMAGE as error:
            raise Unsupported(f"a record of the trace is damaged: {type(error).__name__}: {error}") from error
        of_graphs = (one for one in events if isinstance(one, Captured | Sealed | Dispatched))
        self._start_up = [one for one in of_graphs if isinstance(one, Captured) or not one.step]
        return Trace(events)


def _refuse_problem(record: Record) -> None:
    if record.get("kind") == KIND and record["schema"] != SCHEMA:
        raise Unsupported(f"the trace has schema {record['schema']!r:.40}, and this release reads {SCHEMA}")
    if record.get("event") == "problem":
        raise Unsupported(str(record["reason"]))


def _array(stored: Any) -> Any:
    if stored is None:
        return np.empty(0)
    if not isinstance(stored, Mapping):
        return np.asarray(stored, np.float64)
    values = np.frombuffer(base64.b64decode(stored["data"]), np.dtype(stored["dtype"]).newbyteorder("<"))
    return values.reshape(stored["shape"]).astype(np.float32 if values.itemsize < 8 else np.float64)


def _event(record: Record) -> Event | None:
    """None for the header, and for an event that a later release has added."""
    step, request = int(record.get("step", 0)), str(record.get("request"))
    match record.get("event"):
        case "admitted":
            return Admitted(step, request, int(record["known"]), int(record["hit"]))
        case "prefilled":
            logits = _array(record.get("logits"))
            _must(logits.ndim == 1, "a prefill's logits must be one row")
            return Prefilled(step, request, int(record["start"]), int(record["end"]), logits)
        case "decoded":
            tokens, parents, path, committed = (
                tuple(map(int, record[name])) for name in ("tokens", "parents", "path", "committed")
            )
            _must(tokens and path and committed, "a step's tokens, path and committed tokens may not be empty")
            _must(len(parents) == len(tokens), "each token needs a parent")
            finite = {name: tuple(map(_truth, rows)) for name, rows in record.get("finite", {}).items()}
            tree, logits = DraftTree(tokens, parents, ()), _array(record.get("logits"))
            _must(not logits.size or logits.shape[:-1] == (len(path),), "logits need a row for each node of the path")
            state = None if record.get("state") is None else _array(record["state"])
            _must(state is None or state.ndim == 4, "a state must be [layers, heads, value size, key size]")
            return Decoded(step, request, int(record["root"]), tree, path, committed, logits, finite, state)
        case "released":
            kv = {cache: _array(stored) for cache, stored in record.get("kv", {}).items()}
            _must(kv.keys() <= {"target", "draft"}, "kv must stand under target or draft")
            fits = all(array.ndim == 5 and array.shape[1] == 2 for array in kv.values())
            _must(fits, "kv must be [layers, 2, positions, heads, head size]")
            return Released(step, request, record["reason"], kv, None)
        case "captured" if key := _graph(record["graph"]):
            return Captured(step, key)
        case "sealed":
            return Sealed(0)
        case "replayed" if key := _graph(record["graph"]):
            batch = _graph({**record["graph"], **(record.get("batch") or {}), "kind": key.kind})
            return Dispatched(step, batch or key, key)
    return None


def _graph(stored: Record) -> GraphKey | None:
    """None for a kind that no check knows, such as a prefill's."""
    kind = stored["kind"].strip().lower()
    return GraphKey(kind, int(stored["size"]), _truth(stored["lora"])) if kind in get_args(GraphKind) else None


def _truth(stored: object) -> bool:
    _must(not isinstance(stored, str), f"{stored!r:.40} must be true or false, without quotes")
    return bool(stored)


def _must(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
