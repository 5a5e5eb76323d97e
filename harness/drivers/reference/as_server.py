"""The reference engine as an outsider sees it: `--observe outputs`, and with a probe in it `--observe probe`.

Its runs show only what vLLM and SGLang report, and its scenarios do only what their APIs can.
"""

from collections.abc import Iterator
from dataclasses import replace

from specparity.engine.requests import Acceptance, Output
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import (
    Admitted,
    Captured,
    Decoded,
    Dispatched,
    DraftTree,
    Event,
    GraphKey,
    Launched,
    Prefilled,
    Released,
    Sealed,
    Trace,
)
from specparity.harness.clients.client import Passes
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Finding, Unsupported
from specparity.harness.drivers.reference.rank_runs import Reply
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.harness.drivers.served.driver import counters, with_probed
from specparity.harness.drivers.served.probing import fitted

INSIDE_ONLY = frozenset({Feature.TRACE, Feature.EVICT, Feature.SCRIPTED_DRAWS})


def _as_reported(output: Output, settings: Settings) -> Output:
    """The output as a server gives it: counts by step for a chain (vLLM), and a histogram for a tree (SGLang)."""
    if output.finish_reason == "abort":
        return Output(output.tokens, "abort")
    counts = output.acceptance
    if counts and (bins := counts.steps_by_count) is not None and settings.topk > 1:
        histogram = tuple(bins[drafts] for drafts in range(max(bins, default=0) + 1))
        counts = Acceptance(counts.accepted, counts.drafted, histogram=histogram)
    return replace(output, acceptance=counts, routing=None)


def _metrics(trace: Trace) -> Passes:
    """The counters that vLLM and SGLang both export, taken from the trace."""
    steps = (event for event in trace.of(Dispatched) if event.batch.kind in ("decode", "verify"))
    return Passes(
        total=sum(bool(event.decodes) for event in trace.of(Launched)),
        graphed=sum(event.key is not None for event in steps),
        preempted=sum(event.reason == "preempted" for event in trace.of(Released)),
    )


def _as_probed(event: Event) -> Event | None:
    """A probe shows no draft scores, no routing, no eager pass and nothing of the scheduler."""
    match event:
        case Decoded(tree=tree):
            # To a server's drafter, the rows after the accepted path are padding.
            extended = {name: rows[: len(event.path)] for name, rows in event.finite.items() if name == "draft_extend"}
            return replace(event, tree=DraftTree(tree.tokens, tree.parents, ()), finite={**event.finite, **extended})
        case Released():
            return replace(event, routing=None)
        case Admitted() | Prefilled() | Captured() | Sealed() | Dispatched(key=GraphKey()):
            return event
    return None


class AsServerDriver(RanksDriver):
    with_probe = False

    def describe(self) -> EngineInfo:
        info = super().describe()
        return replace(info, features=info.features - INSIDE_ONLY)

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        """Plays with `strict` off, as no server fills its free memory with NaN, and hides the trace."""
        if any(request.conversation for request in scenario.requests):
            raise Unsupported("a server's API has no field that names a conversation")
        inside = super().run(replace(settings, strict=False), scenario)
        assert inside.trace is not None
        outputs = {id: _as_reported(output, settings) for id, output in inside.outputs.items()}
        run = Run(inside.settings, scenario, outputs, most_at_once=inside.most_at_once)
        run = replace(run, counters=counters(run, Passes(0, 0, preempted=0), _metrics(inside.trace)))
        if not self.with_probe:
            return run
        shown = Trace(list(filter(None, map(_as_probed, inside.trace.events))))
        return with_probed(run, fitted(shown, run, {id: id for id in outputs}))

    def disagreements(self, settings: Settings, replies: list[Reply]) -> Iterator[Finding]:
        """None, because a server does not show what its ranks did."""
        return iter(())


class AsProbedDriver(AsServerDriver):
    with_probe = True
