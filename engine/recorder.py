"""Where the parts of an engine put their trace events."""

from typing import Any

from specparity.engine.trace import Event, Trace


class Recorder:
    def __init__(self, on: bool) -> None:
        self.trace = Trace() if on else None
        self.on = on
        self.step = 0
        """The step that is being launched or settled."""

    def emit(self, kind: type[Event], *fields: Any) -> None:
        if self.trace is not None:
            self.trace.events.append(kind(self.step, *fields))
