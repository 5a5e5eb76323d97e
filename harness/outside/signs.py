"""Evidence that a feature was at work, from what a server says about itself."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from specparity.engine.requests import Output
from specparity.harness.adapters.client import Passes
from specparity.harness.adapters.protocol import Run
from specparity.harness.evidence import Evidence


def _steps(output: Output, speculating: bool) -> int:
    if not speculating:
        return max(len(output.tokens) - 1, 0)
    acceptance = output.acceptance
    return len(acceptance.per_step or ()) or sum(acceptance.histogram or ()) if acceptance else 0


def signs(run: Run, stated: Mapping[str, Any], before: Passes | None, after: Passes | None) -> Counter[str]:
    found: Counter[str] = Counter()
    if before and after:
        steps = sum(_steps(output, run.settings.drafter is not None) for output in run.outputs.values())
        passes = after.total - before.total
        found[Evidence.SHARED_STEPS] = steps - passes if passes else 0
        found[Evidence.GRAPHED_STEPS] = (after.graphed or 0) - (before.graphed or 0)
    if chunk_size := stated.get("chunk_size"):
        read = (len(one.prompt) - (run.outputs[one.id].cached_tokens or 0) for one in run.scenario.requests)
        found[Evidence.CHUNKED] = sum(length > chunk_size for length in read)
    return +found
