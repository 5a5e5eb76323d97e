"""Faults that need several features at once, and something that happened earlier."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, wrapped
from specparity.harness.faults.triggers import reads_hidden_states

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.cache.pages import PagePool
    from specparity.engine.ranks.several import SeveralRanks
    from specparity.engine.rows import Batch, Span
    from specparity.engine.sequence import Sequence
    from specparity.engine.warmup import WarmUp
    from specparity.engine.worker import Worker


@fault("sgl-project/sglang#28254", Basis.OBSERVED, Phase.DRAFT_EXTEND)
def resumed_chunk_ends_with_prediction() -> Wrappers:
    """Where a resumed request's chunk ends inside its output, the drafter reads the target's prediction there."""

    def prefill(call: EngineCall, worker: Worker, sequences: list[Sequence], *rest: Any) -> Any:
        bounds = worker.runtime.upload([(len(one.request.prompt), one.prefill_end) for one in sequences])
        predictions: list[Tensor] = []

        def choose(call: EngineCall, *args: Any) -> Any:
            predictions.append(call(*args))
            return predictions[0]

        def draft_chunks(
            call: EngineCall, worker: Worker, batch: Batch, span: Span, features: Tensor, last: Tensor
        ) -> Any:
            following = (batch.lengths + last + 1)[:, None]
            in_output = (following >= bounds[:, :1]) & (following != bounds[:, 1:])
            read = predictions[0].where(in_output, batch.tokens.gather(1, following))
            return call(worker, batch._replace(tokens=batch.tokens.scatter(1, following, read)), span, features, last)

        wrappers: Wrappers = {"sampling.sampler:Sampler.choose": choose, "worker:Worker.draft_chunks": draft_chunks}
        with wrapped(wrappers if reads_hidden_states(worker) else {}):
            return call(worker, sequences, *rest)

    return {"worker:Worker.prefill": prefill}


@fault("vllm-project/vllm#56734", Basis.OBSERVED, Phase.CACHE_REUSE)
def idle_replica_drafts_into_the_cache() -> Wrappers:
    """An idle replica's dummy step drafts through the first seat's old page table, into blocks that are cached."""
    old_tables: dict[int, Any] = {}

    def release(call: EngineCall, pool: PagePool, seat: int) -> Any:
        if pool.name == "draft" and seat == 1:
            old_tables[id(pool)] = pool.table[seat].copy()
        return call(pool, seat)

    def dummy_decode(call: EngineCall, ranks: SeveralRanks, dummies: WarmUp) -> Any:
        pools = dummies.worker.seats.caches.pools
        pool = pools.get("draft")
        if pool is None or id(pool) not in old_tables or any(pools["target"].lengths):
            return call(ranks, dummies)

        def draft(call: EngineCall, worker: Worker, batch: Batch, lora: bool) -> Any:
            from specparity.engine.drafters.beam import BeamDrafter
            from specparity.engine.model.storage import page_slots

            if isinstance(worker.drafter, BeamDrafter):
                slots = page_slots(worker.runtime.upload(old_tables[id(pool)][None]), pool.page_size)
                batch = batch._replace(seats=batch.seats + 1, draft_slots=slots)
            return call(worker, batch, lora)

        with wrapped({"worker:Worker.draft": draft}):
            return call(ranks, dummies)

    def build_caches(call: EngineCall, *args: Any) -> Any:
        old_tables.clear()
        return call(*args)

    return {
        "cache.pages:PagePool.release": release,
        "ranks.several:SeveralRanks.dummy_decode": dummy_decode,
        "engine:build_caches": build_caches,
    }
