"""Faults in the states of a target with recurrent layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, inside, wrapped
from specparity.harness.faults.triggers import reads_hidden_states

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.engine import Engine
    from specparity.engine.model.llama import PerToken
    from specparity.engine.model.storage import StateCache
    from specparity.engine.rows import Batch, Span
    from specparity.engine.sequence import Chunk, Lease
    from specparity.engine.settling import Settler
    from specparity.engine.target import Target
    from specparity.engine.trace import Ending
    from specparity.engine.tree import Accepted, Tree
    from specparity.engine.worker import Result, Worker


@fault("vllm-project/vllm#53912", Basis.INFERRED, Phase.PREFILL)
def mid_block_state_published() -> Wrappers:
    """When a shared budget ends a chunk inside a prompt's last whole block, that chunk's state becomes the block's."""
    squeezed: WeakKeyDictionary[Lease, Tensor] = WeakKeyDictionary()

    def prefill(call: EngineCall, engine: Engine, chunks: list[Chunk]) -> Any:
        result, states = call(engine, chunks), engine.target.states
        if not states or not reads_hidden_states(engine.worker):
            return result
        for chunk in chunks:
            lease, size = chunk.lease, states.interval
            blocks = lease.prefill_end // size
            if (earlier := squeezed.pop(lease, None)) is not None and chunk.end > blocks * size:
                states.saved[engine.caches.pools["state"].table[lease.seat, blocks - 1]] = earlier
            shared = len(engine.scheduler.running) > 1 and chunk.end - chunk.start != engine.settings.chunk_size
            if shared and (blocks - 1) * size < chunk.end < blocks * size:
                squeezed[lease] = states.current[lease.seat].clone()
        return result

    return {"engine:Engine.prefill": prefill}


@fault("sgl-project/sglang#35694", Basis.ANALOGUE, Phase.CACHE_REUSE)
def overshoot_in_state_key() -> Wrappers:
    """When drafts accepted beyond the stop reach a block's end, the next turn finds none of the answer's states."""

    def settle_decode(call: EngineCall, settler: Settler, lease: Lease, result: Result, row: int) -> None:
        pool, tokens = settler.scheduler.caches.pools.get("state"), lease.sequence.tokens
        computed, held = len(tokens) + int(result.counts[row]) - 1, pool.held(lease.seat) if pool else []
        call(settler, lease, result, row)
        if pool and computed - computed % pool.page_size > len(tokens):
            # SGLang keeps only an answer's latest state, so here all of them get a key that no prompt has.
            for page in pool.blocks.keys() & held:
                key, end = pool.blocks[page]
                if end > lease.prefill_end:
                    overshot = key + b"+%d" % page
                    pool.by_key[overshot], pool.blocks[page] = pool.by_key.pop(key), (overshot, end)

    return {"settling:Settler.settle_decode": settle_decode}


@fault("vllm-project/vllm#39273", Basis.OBSERVED, Phase.VERIFY)
def draftless_step_forgets_accepted() -> Wrappers:
    """A request with no drafts starts from the state of its last step's root, without the drafts accepted since."""
    first_slots: WeakKeyDictionary[StateCache, Tensor] = WeakKeyDictionary()

    def advance(call: EngineCall, states: StateCache, seats: Tensor, new: Tensor) -> None:
        call(states, seats, new)
        if states not in first_slots:
            first_slots[states] = states.current.clone()
        first_slots[states].index_copy_(0, seats, new)

    def compact(call: EngineCall, worker: Worker, batch: Batch, nodes: PerToken, accepted: Accepted) -> Any:
        committed = call(worker, batch, nodes, accepted)
        if states := worker.target.states:
            first_slots[states].index_copy_(0, batch.seats, nodes.states[:, 0])
        return committed

    def verify(call: EngineCall, worker: Worker, batch: Batch, tree: Tree, lora: bool) -> Any:
        if (states := worker.target.states) and states in first_slots:
            start = first_slots[states][batch.seats].where(tree.sizes[:, None] == 1, states.current[batch.seats])
            states.current.index_copy_(0, batch.seats, start)
        return call(worker, batch, tree, lora)

    return {
        "model.storage:StateCache.advance": advance,
        "worker:Worker.compact": compact,
        "worker:Worker.verify": verify,
    }


@fault("sgl-project/sglang#35821", Basis.OBSERVED, Phase.PREFILL)
def empty_prefix_has_a_state() -> Wrappers:
    """A request that ends before its first saved state leaves one under the empty prefix, and later misses copy it."""
    ghosts: WeakKeyDictionary[Engine, Tensor] = WeakKeyDictionary()

    def on_release(call: EngineCall, engine: Engine, lease: Lease, ending: Ending) -> None:
        call(engine, lease, ending)
        states = engine.target.states
        if states and engine.settings.prefix_cache and ending == "finished" and lease.settled < states.interval:
            ghosts.setdefault(engine, states.current[lease.seat].clone())

    def on_admit(call: EngineCall, engine: Engine, lease: Lease) -> None:
        call(engine, lease)
        if (states := engine.target.states) and engine in ghosts and not lease.settled:
            states.current[lease.seat] = ghosts[engine]

    return {"engine:Engine.on_release": on_release, "engine:Engine.on_admit": on_admit}


@fault("vllm-project/vllm#49918", Basis.ANALOGUE, Phase.VERIFY)
def prefill_mistaken_for_verify() -> Wrappers:
    """A prefill with the shape of a verify graph stores no recurrent state, so decoding starts from an empty one."""

    def fits_a_graph(engine: Engine, chunks: list[Chunk]) -> bool:
        widths = {chunk.end - chunk.start for chunk in chunks}
        alone = len(chunks) == len(engine.scheduler.running) and not any(chunk.start for chunk in chunks)
        return bool(engine.drafter and engine.graphs.size_for(len(chunks)) and alone and widths == {engine.graphs.rows})

    lost: Wrappers = {"model.storage:StateCache.advance": lambda call, cache, seats, new: call(cache, seats * 0, new)}
    return {"engine:Engine.prefill": inside(lost, fits_a_graph)}


@fault("vllm-project/vllm#45100", Basis.ANALOGUE, Phase.VERIFY)
def accepted_count_of_another_row() -> Wrappers:
    """Under overlap, a request in its first step and its neighbour roll their states back by each other's count."""
    decoding: WeakSet[Lease] = WeakSet()

    def decode(call: EngineCall, engine: Engine, leases: list[Lease]) -> Any:
        joined = len(leases) > 1 and leases[-1] not in decoding and leases[-2] in decoding
        decoding.update(leases)

        def keep(call: EngineCall, target: Target, batch: Batch, span: Span, committed: PerToken, last: Tensor) -> None:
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
        def emit_tokens(call: EngineCall, settler: Settler, lease: Lease, result: Result, row: int) -> None:
            tokens, states = lease.sequence.tokens, engine.target.states
            uncut = len(tokens) + int(result.counts[row])
            call(settler, lease, result, row)
            blocks = (len(tokens) - 1) // states.interval if states else 0
            if states and len(tokens) < uncut and blocks * states.interval > lease.prefill_end:
                states.saved[engine.caches.pools["state"].table[lease.seat, blocks - 1]] = states.current[lease.seat]

        return {"settling:Settler.emit_tokens": emit_tokens}

    return {"engine:Engine.step": lambda call, engine: inside(settle(engine))(call, engine)}
