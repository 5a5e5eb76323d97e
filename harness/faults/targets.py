"""Faults that need a target with recurrent layers or a sliding window."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from specparity.harness.faults.definition import Basis, Call, Wrappers, fault, inside, wrapped
from specparity.harness.verdicts import Phase

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.engine import Engine
    from specparity.engine.model.layers import Pass
    from specparity.engine.model.llama import PerToken
    from specparity.engine.rows import Batch, Span
    from specparity.engine.sequence import Chunk, Lease
    from specparity.engine.settling import Settler
    from specparity.engine.target import Target
    from specparity.engine.worker import Result


@fault("vllm-project/vllm#49918", Basis.ANALOGUE, Phase.VERIFY)
def prefill_mistaken_for_verify() -> Wrappers:
    """A prefill with the shape of a verify graph stores no recurrent state, so decoding starts from an empty one."""

    def fits_a_graph(engine: Engine, chunks: list[Chunk]) -> bool:
        widths = {chunk.end - chunk.start for chunk in chunks}
        alone = len(chunks) == len(engine.scheduler.running) and not any(chunk.start for chunk in chunks)
        return bool(engine.drafter and engine.graphs.size_for(len(chunks)) and alone and widths == {engine.graphs.rows})

    lost: Wrappers = {"cache.storage:StateCache.advance": lambda call, cache, seats, new: call(cache, seats * 0, new)}
    return {"engine:Engine.prefill": inside(lost, fits_a_graph)}


@fault("vllm-project/vllm#45100", Basis.ANALOGUE, Phase.VERIFY)
def accepted_count_of_another_row() -> Wrappers:
    """Under overlap, a request in its first step and its neighbour roll their states back by each other's count."""
    decoding: WeakSet[Lease] = WeakSet()

    def decode(call: Call, engine: Engine, leases: list[Lease]) -> Any:
        joined = len(leases) > 1 and leases[-1] not in decoding and leases[-2] in decoding
        decoding.update(leases)

        def keep(call: Call, target: Target, batch: Batch, span: Span, committed: PerToken, last: Tensor) -> None:
            call(target, batch, span, committed, last)
            if target.states:
                swapped = last.clone()
                swapped[-2:] = last[-2:].flip(0)
                target.states.advance(batch.seats, committed.states[span.row(swapped)])

        with wrapped({"target:Target.keep": keep} if joined and engine.settings.overlap else {}):
            return call(engine, leases)

    return {"engine:Engine.decode": decode}


@fault("raullenchai/Rapid-MLX#2751", Basis.ANALOGUE, Phase.PREFILL)
def state_saved_past_the_stop() -> Wrappers:
    """When a stop cuts an accepted run, the output's last cached state is the one from after the whole run."""

    def settle(engine: Engine) -> Wrappers:
        def emit_tokens(call: Call, settler: Settler, lease: Lease, result: Result, row: int) -> None:
            tokens, states = lease.sequence.tokens, engine.target.states
            uncut = len(tokens) + int(result.counts[row])
            call(settler, lease, result, row)
            blocks = (len(tokens) - 1) // states.interval if states else 0
            if states and len(tokens) < uncut and blocks * states.interval > lease.prefill_end:
                states.saved[engine.caches.pools["state"].table[lease.seat, blocks - 1]] = states.current[lease.seat]

        return {"settling:Settler.emit_tokens": emit_tokens}

    return {"engine:Engine.step": lambda call, engine: inside(settle(engine))(call, engine)}


@fault("flashinfer-ai/flashinfer#4137", Basis.OBSERVED, Phase.VERIFY)
def window_edge_of_last_draft() -> Wrappers:
    """All nodes get the window's left edge of the deepest one, so the others lose their oldest keys."""

    def layout(call: Call, current: Pass, window: int | None) -> Any:
        right = call(current, window)
        if window is None or right.tail is None or not 1 < (depth := right.tail.shape[1]) <= window:
            return right
        prefix = right.prefix_lens[:, None]
        positions = (prefix + depth - window).clamp(min=0) + prefix.new_ones(window).cumsum(0) - 1
        beyond = positions - prefix
        nodes = right.tail.gather(1, beyond.clamp(0, depth - 1)).where(beyond < depth, -1)
        return replace(right, prefix_lens=right.prefix_lens * 0, tail=positions.where(beyond < 0, nodes), window=None)

    return {"model.layers:Pass.layout": layout}
