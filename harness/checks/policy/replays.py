"""Each graph is captured once, a batch that fits one uses it, and the engine's account of its replays is true."""

from collections import Counter
from collections.abc import Iterator

from specparity.engine.trace import Captured, Collective, Dispatched, DummyPass, GraphKey, Launched, Replayed, Sealed
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.checks.model.graphs import described
from specparity.harness.core.verdicts import Finding, Phase


def _misdispatch(run: JudgedRun, event: Dispatched, batch: GraphKey, captured: set[GraphKey]) -> str | None:
    if event.batch != batch:
        return "a pass describes its batch wrongly"
    if event.key is None:
        fits = any(graph.size >= batch.size for graph in captured)
        return "a batch ran eagerly although a graph fits it" if fits else None
    if event.key.lora != batch.lora and (batch.lora or run.settings.lora_specialization):
        return "a batch replayed a graph that was captured under the other LoRA key"
    return None


def replays_are_as_dispatched(run: JudgedRun) -> Iterator[Finding]:
    assert run.trace is not None
    captured: set[GraphKey] = set()
    counted: set[GraphKey] = set()
    replayed: Counter[GraphKey | None] = Counter()
    graphed_steps = {event.step for event in run.trace.of(Dispatched) if event.key}
    sealed, size, lora = False, 0, False
    for event in run.trace.events:
        match event:
            case Captured(step, key):
                if sealed or key in captured:
                    claim = "a graph was captured after sealing" if sealed else "a graph was captured twice"
                    yield Finding(Phase.WARMUP, claim, step=step, actual=described(key))
                captured.add(key)
            case Sealed():
                sealed = True
            case Launched():
                size = len(event.decodes)
                lora = any(run.stories[request].adapter for request in event.decodes)
            case DummyPass(kind="decode"):
                size, lora = 1, False
            case Dispatched() if sealed:
                batch = GraphKey(event.batch.kind, size, lora)
                if wrong := _misdispatch(run, event, batch, captured):
                    expected, actual = described(batch), described(event.key)
                    yield Finding(Phase.GRAPH_DISPATCH, wrong, step=event.step, expected=expected, actual=actual)
                replayed[event.key] += 1
            case Collective(step, _, name, True) if step not in graphed_steps:
                claim = "a collective counts as replayed in a step that replayed no graph"
                yield Finding(Phase.GRAPH_DISPATCH, claim, step=step, actual=name)
            case Replayed(step, key, count):
                if count != replayed[key]:
                    claim, said = "a graph was not replayed as often as the engine says", f"{replayed[key]} replays"
                    yield Finding(Phase.GRAPH_DISPATCH, claim, step=step, expected=said, actual=str(count))
                counted.add(key)
    if uncounted := captured - counted:
        yield Finding(Phase.GRAPH_DISPATCH, "a graph's replays were not counted", actual=described(uncounted.pop()))
