"""Where the reference engine was when it raised an exception."""

from pathlib import Path
from traceback import walk_tb

from specparity import engine
from specparity.harness.verdicts import Crash, Finding, Phase

_ENGINE = Path(engine.__file__).parent
PHASES = {
    "Caches.hit": Phase.CACHE_REUSE,
    "Caches.attach": Phase.CACHE_REUSE,
    "Caches.commit": Phase.CACHE_REUSE,
    "Worker.prefill": Phase.PREFILL,
    "Buffers.load": Phase.GRAPH_DISPATCH,
    "Worker.draft": Phase.DRAFT,
    "Worker.verify": Phase.VERIFY,
    "Worker.decode": Phase.ACCEPT,
    "Worker.compact": Phase.COMPACT,
    "Worker.extend": Phase.DRAFT_EXTEND,
    "Worker.draft_chunks": Phase.DRAFT_EXTEND,
    "Stops.cut": Phase.STOP,
}
"""The innermost of these calls decides. Outside them all the engine is keeping its books."""


def crash(error: Exception, step: int | None) -> Crash:
    """`step` is None at start-up."""
    frames = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    phases = [PHASES[code.co_qualname] for code, _ in frames if code.co_qualname in PHASES]
    phase = Phase.WARMUP if step is None else phases[-1] if phases else Phase.ACCOUNTING
    own = [(code, line) for code, line in frames if Path(code.co_filename).is_relative_to(_ENGINE)]
    code, line = (own or frames)[-1]
    kind, when = type(error).__name__, "at start-up" if step is None else f"in step {step}, in {phase}"
    place = f"{code.co_qualname} ({Path(code.co_filename).name}, line {line})"
    finding = Finding(phase, f"the engine crashed with {kind} in {code.co_qualname}", step=step or 0, actual=str(error))
    return Crash(f"the engine crashed {when}: {kind}: {error}\n  in {place}", finding)
