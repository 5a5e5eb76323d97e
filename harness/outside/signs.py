"""Evidence that a feature was at work, from a server's own counters."""

from specparity.engine.requests import Output
from specparity.harness.adapters.client import Passes
from specparity.harness.adapters.protocol import Run
from specparity.harness.evidence import Evidence

_COUNTERS = {"graphed": Evidence.GRAPHED_STEPS, "padded": Evidence.PADDED_STEPS, "preempted": Evidence.PREEMPTIONS}


def _steps(output: Output, speculating: bool) -> int:
    if not speculating:
        return max(len(output.tokens) - 1, 0)
    bins = output.acceptance and output.acceptance.steps_by_count
    return bins.total() if bins else 0


def signs(run: Run, before: Passes | None, after: Passes | None) -> dict[str, int]:
    """A kind of evidence that the server does not count has no entry."""
    found: dict[str, int] = {}
    if before and after:
        steps = sum(_steps(output, run.settings.drafter is not None) for output in run.outputs.values())
        passes = after.total - before.total
        found[Evidence.SHARED_STEPS] = max(steps - passes, 0) if passes else 0
        for name, evidence in _COUNTERS.items():
            if (count := getattr(after, name)) is not None:
                found[evidence] = count - (getattr(before, name) or 0)
    read = [len(one.prompt) - (run.outputs[one.id].cached_tokens or 0) for one in run.scenario.requests]
    if (chunk_size := run.settings.chunk_size) and (longer := sum(length > chunk_size for length in read)):
        found[Evidence.LONGER_THAN_A_CHUNK] = longer
    return found
