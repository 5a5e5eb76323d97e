"""Where the parts of an engine put their trace events."""

from collections.abc import Callable
from typing import Any

from specparity.engine.trace import Event, Trace


class Recorder:
    def __init__(self, on: bool) -> None:
        self.on = on
        self.step = 0
        """The step that is being launched or settled."""
        self._events: list[Callable[[], Event]] = []

    def emit(self, kind: type[Event], *fields: Any) -> None:
        self.emit_later(kind, lambda: fields)

    def emit_later(self, kind: type[Event], fields: Callable[[], tuple[Any, ...]]) -> None:
        """The event keeps its place, and `fields` is called when the trace is read.

        Waiting for a download here would drain the step in flight, and so hide the races of overlap.
        """
        if self.on:
            step = self.step
            self._events.append(lambda: kind(step, *fields()))

    @property
    def trace(self) -> Trace | None:
        return Trace([event() for event in self._events]) if self.on else None
