"""Faults that need a target with a sliding window or an indexer."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from specparity.engine.settings import TARGET_TRAITS
from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.engine import Engine
    from specparity.engine.model.layers import Pass
    from specparity.engine.rows import Batch, Rows
    from specparity.engine.scheduler import Scheduler
    from specparity.engine.sequence import Lease
    from specparity.engine.settling import InFlight, Settler
    from specparity.engine.target import Target
    from specparity.engine.tree import Accepted, Tree
    from specparity.engine.worker import Worker


@fault("flashinfer-ai/flashinfer#4137", Basis.OBSERVED, Phase.VERIFY)
def window_edge_of_last_draft() -> Wrappers:
    """All nodes get the window's left edge of the deepest one, so the others lose their oldest keys."""

    def layout(call: EngineCall, current: Pass, window: int | None) -> Any:
        right = call(current, window)
        if window is None or right.tail is None or not 1 < (depth := right.tail.shape[1]) <= window:
            return right
        prefix = right.prefix_lens[:, None]
        positions = (prefix + depth - window).clamp(min=0) + prefix.new_ones(window).cumsum(0) - 1
        beyond = positions - prefix
        nodes = right.tail.gather(1, beyond.clamp(0, depth - 1)).where(beyond < depth, -1)
        return replace(right, prefix_lens=right.prefix_lens * 0, tail=positions.where(beyond < 0, nodes), window=None)

    return {"model.layers:Pass.layout": layout}


@fault("ml-explore/mlx-lm#1423", Basis.ANALOGUE, Phase.VERIFY)
def full_window_keeps_rejected() -> Wrappers:
    """Once a sliding window is full nothing is trimmed, so a rejected draft's KV stays in the next token's place."""
    taken: WeakKeyDictionary[Target, Tensor] = WeakKeyDictionary()  # by seat: 1 if a draft lies in the root's slot
    sizes: WeakKeyDictionary[Target, Tensor] = WeakKeyDictionary()

    def verify(call: EngineCall, worker: Worker, batch: Batch, tree: Tree, lora: bool) -> Any:
        if worker.drafter and any(worker.target.model.config.windows):
            taken.setdefault(worker.target, worker.seats.lengths * 0)
            sizes[worker.target] = tree.sizes
        return call(worker, batch, tree, lora)

    def forward(call: EngineCall, target: Target, lora: bool, batch: Batch, tokens: Tensor, rows: Rows) -> Any:
        if target in taken and rows.layout.tail is None:  # a prefill, which starts afresh
            taken[target].index_fill_(0, batch.seats, 0)
        elif target in taken:
            free = (taken[target][batch.seats][rows.span.owners] == 0) | (rows.span.offsets > 0)
            rows = replace(rows, write_slots=rows.write_slots * free)
        return call(target, lora, batch, tokens, rows)

    def move_kv(call: EngineCall, target: Target, batch: Batch, accepted: Accepted) -> None:
        if target not in taken:
            call(target, batch, accepted)
            return
        places, counts = target.runtime.arange(accepted.path.shape[1]), accepted.accept_length + 1
        first_rejected = ((accepted.path == places) & (places < counts[:, None])).sum(1)
        source, root = (batch.target_slots.gather(1, (batch.lengths + n)[:, None]) for n in (first_rejected, counts))
        admissions = (sizes[target] > counts) & (batch.lengths + sizes[target] >= (target.model.config.window or 0))
        rejected = target.cache.read(source[:, 0])
        call(target, batch, accepted)
        target.cache.kv.index_copy_(
            2, root[:, 0], rejected.where(admissions[:, None, None], target.cache.read(root[:, 0]))
        )
        taken[target].index_copy_(0, batch.seats, admissions.long())

    return {"worker:Worker.verify": verify, "target:Target.forward": forward, "target:Target.move_kv": move_kv}


@fault("sgl-project/sglang#31270, vllm-project/vllm#51593", Basis.ANALOGUE, Phase.VERIFY, crashes=True)
def padding_stalls_the_indexer() -> Wrappers:
    """Padding rows of a verify graph give the indexer negative lengths, so that step never ends and none follows."""
    stalled: WeakSet[Scheduler] = WeakSet()

    def decode(call: EngineCall, engine: Engine, leases: list[Lease]) -> Any:
        padded = engine.graphs.size_for(len(leases)) not in (None, len(leases))
        if padded and engine.drafter and TARGET_TRAITS[engine.settings.target].routed:
            stalled.add(engine.scheduler)
        return call(engine, leases)

    def schedule(call: EngineCall, scheduler: Scheduler) -> Any:
        from specparity.engine.sequence import Plan

        return Plan() if scheduler in stalled else call(scheduler)

    def settle(call: EngineCall, settler: Settler, launched: InFlight) -> None:
        if settler.scheduler not in stalled:
            call(settler, launched)

    return {
        "engine:Engine.decode": decode,
        "scheduler:Scheduler.schedule": schedule,
        "settling:Settler.settle": settle,
    }
