"""Each graph is captured once, none is replayed before capture is sealed, and a batch gets the graph made for it."""

from collections import Counter
from collections.abc import Iterator

from specparity.engine.trace import Captured, Dispatched, DummyPass, GraphKey, Launched, Replayed, Sealed
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

_PADDED = {
    "decode": Evidence.PADDED_DECODE,
    "draft": Evidence.PADDED_DRAFT,
    "verify": Evidence.PADDED_VERIFY,
    "draft_extend": Evidence.PADDED_DRAFT_EXTEND,
}


def _described(key: GraphKey | None) -> str:
    return "no graph" if key is None else f"{key.kind} of size {key.size} {'with' if key.lora else 'without'} adapters"


def _misdispatch(run: JudgedRun, event: Dispatched, batch: GraphKey, captured: set[GraphKey]) -> str | None:
    key = event.key
    if event.batch != batch:
        return "a pass describes its batch wrongly"
    if key is None:
        fits = any(graph.size >= batch.size for graph in captured)
        return "a batch ran eagerly although a graph fits it" if fits else None
    if key not in captured or key.kind != batch.kind or key.size < batch.size:
        return "a batch replayed a graph that does not fit it"
    if key.lora != batch.lora and (batch.lora or run.settings.lora_specialization):
        return "a batch replayed a graph that was captured under the other LoRA key"
    return None


def _count(run: JudgedRun, event: Dispatched) -> None:
    if event.key is not None:
        evidence, batch = run.evidence, event.batch
        evidence[Evidence.REPLAYS] += 1
        evidence[_PADDED[batch.kind]] += event.key.size > batch.size
        evidence[Evidence.REPLAYS_WITH_ADAPTERS if batch.lora else Evidence.REPLAYS_WITHOUT_ADAPTERS] += 1


def graphs_fit_their_batches(run: JudgedRun) -> Iterator[Finding]:
    assert run.trace is not None
    captured: set[GraphKey] = set()
    counted: set[GraphKey] = set()
    replayed: Counter[GraphKey | None] = Counter()
    sealed, size, lora = False, 0, False
    for event in run.trace.events:
        match event:
            case Captured(step, key):
                if sealed or key in captured:
                    claim = "a graph was captured after sealing" if sealed else "a graph was captured twice"
                    yield Finding(Phase.WARMUP, claim, step=step, actual=_described(key))
                captured.add(key)
            case Sealed():
                sealed = True
            case Launched():
                size = len(event.decodes)
                lora = any(run.stories[request].adapter for request in event.decodes)
            case DummyPass(kind="decode"):
                size, lora = 1, False
            case Dispatched() if not sealed:
                if event.key:
                    claim = "a graph was replayed before capture was sealed"
                    yield Finding(Phase.WARMUP, claim, step=event.step, actual=_described(event.key))
            case Dispatched():
                batch = GraphKey(event.batch.kind, size, lora)
                if wrong := _misdispatch(run, event, batch, captured):
                    expected, actual = _described(batch), _described(event.key)
                    yield Finding(Phase.GRAPH_DISPATCH, wrong, step=event.step, expected=expected, actual=actual)
                replayed[event.key] += 1
                _count(run, event)
            case Replayed(step, key, count):
                if count != replayed[key]:
                    claim, said = "a graph was not replayed as often as the engine says", f"{replayed[key]} replays"
                    yield Finding(Phase.GRAPH_DISPATCH, claim, step=step, expected=said, actual=str(count))
                counted.add(key)
    if uncounted := captured - counted:
        yield Finding(Phase.GRAPH_DISPATCH, "a graph's replays were not counted", actual=_described(uncounted.pop()))
    # An engine may pad more than it must, so a larger graph can stand in for one that differs only in size.
    used = {(key.kind, key.lora) for key in +replayed if key}
    run.evidence[Evidence.EVERY_GRAPH_REPLAYED] += bool(used) and {(key.kind, key.lora) for key in captured} <= used
