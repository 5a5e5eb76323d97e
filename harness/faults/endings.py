"""Faults in how a request ends: its stop, its preemption or abort, and the return of its pages."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault

if TYPE_CHECKING:
    from specparity.engine.cache.prefixes import Caches
    from specparity.engine.requests import Request
    from specparity.engine.sequence import Lease, Sequence
    from specparity.engine.settling import InFlight, Settler
    from specparity.engine.stops import Stops


@fault("huggingface/transformers#47912", Basis.OBSERVED, Phase.STOP)
def eos_only_at_end_of_run() -> Wrappers:
    """Only the last token of an accepted run is tested for EOS."""

    def stop_token_end(call: EngineCall, stops: Stops, request: Request, run: list[int]) -> Any:
        at_end = len(run) if call(stops, request, run[-1:]) else None
        return call(stops, replace(request, ignore_eos=True), run) or at_end

    return {"stops:Stops.stop_token_end": stop_token_end}


@fault("sgl-project/sglang#23802", Basis.OBSERVED, Phase.STOP)
def stop_string_tail_fixed() -> Wrappers:
    """Stop strings are sought in a tail one token longer than the longest of them, however long the run was."""

    def stop_string_end(call: EngineCall, stops: Any, sequence: Sequence, run: list[int]) -> Any:
        request = sequence.request
        if request.stop_strings:
            tokenizer = stops.decode.__self__
            tail = 1 + max(len(tokenizer.encode(stop, add_special_tokens=False)) for stop in request.stop_strings)
            if not stops.holds_stop_string(request, (sequence.output + run)[-tail:]):
                return None
        return call(stops, sequence, run)

    return {"stops:Stops.stop_string_end": stop_string_end}


@fault("vllm-project/vllm#48245", Basis.OBSERVED, Phase.ACCOUNTING, crashes=True)
def preempted_result_settled() -> Wrappers:
    """The result of a step that was in flight when its request was preempted is settled as if it were current."""
    return {
        "settling:Settler.is_current": lambda call, settler, lease: (
            call(settler, lease) or lease.sequence.finish_reason is None
        )
    }


@fault("sgl-project/mini-sglang#111", Basis.OBSERVED, Phase.ACCOUNTING)
def abort_frees_twice() -> Wrappers:
    """An abort frees a request's pages, and the step in flight frees them again if it would have ended the request."""
    freed: dict[Lease, list[int]] = {}

    def release(call: EngineCall, caches: Caches, lease: Lease) -> Any:
        pool = caches.pools["target"]
        if lease.sequence.finish_reason == "abort":
            freed[lease] = [page for page in pool.held(lease.seat) if page not in pool.blocks]
        return call(caches, lease)

    def settle(call: EngineCall, settler: Settler, launched: InFlight) -> None:
        call(settler, launched)
        _, result = launched.results.wait()
        for row, lease in enumerate(launched.plan.decodes):
            if result and lease in freed:
                run = result.tokens[row, : int(result.counts[row])].tolist()
                if settler.stops.cut(lease.sequence, run)[1]:
                    settler.scheduler.caches.pools["target"].free += freed.pop(lease)

    return {"cache.prefixes:Caches.release": release, "settling:Settler.settle": settle}


@fault("sgl-project/sglang-jax#1147", Basis.OBSERVED, Phase.ACCOUNTING)
def speculative_pages_leak() -> Wrappers:
    """A finished request returns the pages of its prompt, and none that speculative steps took."""

    def release(call: EngineCall, caches: Caches, lease: Lease) -> Any:
        if lease.sequence.finish_reason and lease.sequence.drafted:
            pool = caches.pools["target"]
            pool.lengths[lease.seat] = pool.pages_for(lease.prefill_end)
        return call(caches, lease)

    return {"cache.prefixes:Caches.release": release}
