"""Changes that leave the engine correct, and so must raise no alarm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from specparity.harness.faults.definition import EngineCall, Wrappers, harmless, wrapped

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.cache.pages import PagePool
    from specparity.engine.engine import Engine
    from specparity.engine.graphs.runner import GraphRunner
    from specparity.engine.requests import Request
    from specparity.engine.scheduler import Scheduler
    from specparity.engine.sequence import Lease


@harmless
def other_pages() -> Wrappers:
    """Free pages are handed out from both ends of the list in turn."""

    def reserve(call: EngineCall, pool: PagePool, seat: int, tokens: int) -> Any:
        pool.free.reverse()
        return call(pool, seat, tokens)

    return {"cache.pages:PagePool.reserve": reserve}


@harmless
def other_row_order() -> Wrappers:
    """The requests of a batch are laid out in reverse."""

    def schedule(call: EngineCall, scheduler: Scheduler) -> Any:
        plan = call(scheduler)
        plan.chunks.reverse()
        plan.decodes.reverse()
        return plan

    return {"scheduler:Scheduler.schedule": schedule}


@harmless
def more_padding() -> Wrappers:
    """A batch that would fill a graph takes the next larger one."""

    def size_for(call: EngineCall, runner: GraphRunner, requests: int) -> Any:
        return call(runner, requests + runner.sealed) or call(runner, requests)

    return {"graphs.runner:GraphRunner.size_for": size_for}


@harmless
def other_graph_sizes() -> Wrappers:
    """Every graph has room for one more request than the settings ask, where the token budget allows it."""

    def make(call: EngineCall, runtime: Any, settings: Any, *rest: Any) -> Any:
        runner, unbounded = call(runtime, settings, *rest), settings.max_num_batched_tokens is None
        runner.sizes = tuple(sorted({size + (unbounded or size < settings.max_num_seqs) for size in runner.sizes}))
        return runner

    return {"engine:GraphRunner": make}


@harmless
def other_admission_order() -> Wrappers:
    """The newest waiting request is admitted first."""

    def submit(call: EngineCall, engine: Engine, request: Request) -> None:
        call(engine, request)
        engine.scheduler.waiting.rotate(1)

    return {"engine:Engine.submit": submit}


@harmless
def other_eviction_order() -> Wrappers:
    """The most recently used idle pages are evicted first."""
    return {"cache.pages:PagePool.victims": lambda call, pool, count: call(pool, len(pool.idle))[::-1][:count]}


@harmless
def other_preemption_order() -> Wrappers:
    """A request that needs room preempts the next younger one, not the youngest."""

    def make_room(call: EngineCall, scheduler: Scheduler, lease: Lease, rows: int) -> Any:
        def preempt(call: EngineCall, _: Scheduler, youngest: Lease) -> Any:
            younger = scheduler.running[scheduler.running.index(lease) + 1 :]
            return call(scheduler, next(iter(younger), youngest))

        with wrapped({"scheduler:Scheduler.preempt": preempt}):
            return call(scheduler, lease, rows)

    return {"scheduler:Scheduler.make_room": make_room}


@harmless
def other_node_order() -> Wrappers:
    """The nodes of each level of a tree are stored in reverse."""

    def prune(call: EngineCall, *args: Any) -> Any:
        tree = call(*args)
        nodes = tree.tokens.shape[1]
        order = (tree.depths * nodes - tree.tokens.new_ones(nodes).cumsum(0)).argsort(1)
        tokens, parents, scores = (field.gather(1, order) for field in (tree.tokens, tree.parents, tree.scores))
        return tree.of(tokens, order.argsort(1).gather(1, parents), scores, tree.ancestors.shape[2] - 1)

    return {"drafters.beam:prune": prune}


@harmless
def accept_by_equality() -> Wrappers:
    """Under sampling, a draft is accepted exactly when it equals a token drawn from the target."""

    def verify(call: EngineCall, probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Any:
        return call(probabilities, drafted & False, uniform)

    return {"sampling.sampler:verify_by_sampling": verify}
