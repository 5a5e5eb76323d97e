"""Loads a probe into a server, and fits the trace that comes back to a run's requests."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from specparity.engine.requests import Request
from specparity.engine.trace import Admitted, Captured, Decoded, Dispatched, Event, Prefilled, Released, Sealed, Trace
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Unsupported

_OF_A_REQUEST = (Admitted, Prefilled, Decoded, Released)


def write_plugin(probe: tuple[str, Path], folder: Path) -> None:
    """Makes `folder` a distribution whose entry point in the engine's plugin group is the probe."""
    group, source = probe
    metadata = folder / "specparity_probe-1.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, folder / "specparity_probe.py")
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: specparity-probe\nVersion: 1\n", "utf-8")
    (metadata / "entry_points.txt").write_text(f"[{group}]\nspecparity_probe = specparity_probe:register\n", "utf-8")


def with_probe(env: Mapping[str, str], probe: tuple[str, Path], folder: Path) -> dict[str, str]:
    """The environment under which a server loads the probe, and writes its trace into `folder`."""
    write_plugin(probe, folder / "plugin")
    paths = (str(folder / "plugin"), env.get("PYTHONPATH", os.environ.get("PYTHONPATH")))
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, paths)), "SPECPARITY_TRACE": str(folder)}


def fitted(trace: Trace, run: Run, names: Mapping[str, str]) -> Trace:
    """Only what the run's outputs can be held against, with steps counted from its first.

    `names` gives the run's id for each id that the engine was sent. Aborted requests are left out, since the engine
    goes on for some steps whose tokens nobody sees.
    """
    own = [
        replace(one, request=names[one.request])
        for one in trace.events
        if isinstance(one, _OF_A_REQUEST) and one.request in names
    ]
    steps = [event.step for event in own] or [1]
    first, last = min(steps), max(steps)
    start_up = [
        one
        for one in trace.events
        if isinstance(one, Captured | Sealed) or (isinstance(one, Dispatched) and not one.step)
    ]
    events: list[Event] = [one for one in trace.of(Dispatched) if first <= one.step <= last]
    for request in _answered(run):
        output, history = run.outputs[request.id], [event for event in own if event.request == request.id]
        if history and not isinstance(history[0], Admitted):
            history.insert(0, Admitted(history[0].step, request.id, len(request.prompt), output.cached_tokens or 0))
        events += _that_counted(history, len(request.prompt) + len(output.tokens))
    shifted = (replace(event, step=event.step - first + 1) for event in events)
    return Trace([*(replace(event, step=0) for event in start_up), *shifted])


def within_vocabulary(trace: Trace, size: int) -> Trace:
    """Without the columns with which an engine pads its logits."""
    events: list[Event] = []
    for event in trace.events:
        if isinstance(event, Prefilled | Decoded) and event.logits.size:
            if (width := event.logits.shape[-1]) < size:
                raise Unsupported(f"the trace has {width} logits a row, and the vocabulary {size} tokens")
            event = replace(event, logits=event.logits[..., :size])
        events.append(event)
    return Trace(events)


def gap(trace: Trace, run: Run) -> str:
    """Why the trace does not cover every token of the answered requests, if it does not."""
    reached = {event.request: event.end for event in trace.of(Prefilled)}
    for event in trace.of(Decoded):
        reached[event.request] = max(reached.get(event.request, 0), event.root + len(event.tokens))
    for request in _answered(run):
        if request.id not in reached:
            return "the trace does not name every request by its `Call.id`"
        if reached[request.id] < len(request.prompt) + len(run.outputs[request.id].tokens) - 1:
            return "the trace lacks the last steps of a request"
    return ""


def _answered(run: Run) -> list[Request]:
    return [request for request in run.scenario.requests if run.outputs[request.id].finish_reason != "abort"]


def _that_counted(history: list[Admitted | Prefilled | Decoded | Released], length: int) -> Iterator[Event]:
    """Without the steps that overlap scheduling ran past the request's end or its preemption, and then discarded."""
    for index, event in enumerate(history):
        known = min([length, *(later.known for later in history[index + 1 :] if isinstance(later, Admitted))])
        if isinstance(event, Admitted) and event.known >= length:
            return
        if not isinstance(event, Decoded) or event.root + 1 < known:
            yield event
