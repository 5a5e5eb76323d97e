"""No graph is replayed before capture is sealed, and a batch gets a graph that was made for it."""

from collections.abc import Iterator

from specparity.engine.trace import Captured, Dispatched, GraphKey, Sealed, Trace
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

_PADDED = {
    "decode": Evidence.PADDED_DECODE,
    "draft": Evidence.PADDED_DRAFT,
    "verify": Evidence.PADDED_VERIFY,
    "draft_extend": Evidence.PADDED_DRAFT_EXTEND,
}


def described(key: GraphKey | None) -> str:
    return "no graph" if key is None else f"{key.kind} of size {key.size} {'with' if key.lora else 'without'} adapters"


def _misfit(key: GraphKey, batch: GraphKey, captured: set[GraphKey]) -> str | None:
    if key not in captured or key.kind != batch.kind or key.size < batch.size:
        return "a batch replayed a graph that does not fit it"
    # A drafter may take no adapters, and a target may run every batch under its graph with adapters.
    has_its_own = any((graph.kind, graph.lora) == (batch.kind, batch.lora) for graph in captured)
    if key.lora != batch.lora and (has_its_own or (batch.lora and batch.kind in ("decode", "verify"))):
        return "a batch replayed a graph that was captured under the other LoRA key"
    return None


def _count(run: JudgedRun, event: Dispatched) -> None:
    if event.key is not None:
        evidence, batch = run.evidence, event.batch
        evidence[Evidence.REPLAYS] += 1
        evidence[_PADDED[batch.kind]] += event.key.size > batch.size
        evidence[Evidence.REPLAYS_WITH_ADAPTERS if batch.lora else Evidence.REPLAYS_WITHOUT_ADAPTERS] += 1


def graphs_fit_their_batches(run: JudgedRun) -> Iterator[Finding]:
    captured: set[GraphKey] = set()
    used: set[tuple[str, bool]] = set()
    sealed = False
    for event in (run.trace or run.played.probed or Trace()).events:
        match event:
            case Captured(key=key):
                captured.add(key)
            case Sealed():
                sealed = True
            case Dispatched(step, batch, GraphKey() as key):
                if not sealed:
                    claim = "a graph was replayed before capture was sealed"
                    yield Finding(Phase.WARMUP, claim, step=step, actual=described(key))
                    continue
                if wrong := _misfit(key, batch, captured):
                    expected, actual = described(batch), described(key)
                    yield Finding(Phase.GRAPH_DISPATCH, wrong, step=step, expected=expected, actual=actual)
                used.add((key.kind, key.lora))
                _count(run, event)
    # An engine may pad more than it must, so a larger graph can stand in for one that differs only in size.
    run.evidence[Evidence.EVERY_GRAPH_REPLAYED] += bool(used) and {(key.kind, key.lora) for key in captured} <= used
