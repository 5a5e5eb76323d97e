"""Faults in which an earlier step's drafts are verified again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from specparity.engine.constraints import FORBIDDEN
from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, wrapped

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.engine import Engine
    from specparity.engine.model.llama import PerToken
    from specparity.engine.rows import Batch
    from specparity.engine.sampling.masks import Masks
    from specparity.engine.sequence import Lease, Sequence
    from specparity.engine.tree import Accepted, Tree
    from specparity.engine.worker import Worker


def _drafts_kept(skips: Callable[[Engine, Lease, Lease], object], damage: Callable[[Tensor], Wrappers]) -> Wrappers:
    """`skips` is also given the lease of the request's last drafts, and `damage` which rows [B] hold old ones."""
    pending: dict[Sequence, tuple[Lease, Tensor]] = {}

    def decode(call: EngineCall, engine: Engine, leases: list[Lease]) -> Any:
        stale = [one.sequence in pending and bool(skips(engine, one, pending[one.sequence][0])) for one in leases]

        def draft(call: EngineCall, *args: Any) -> Any:
            tree = call(*args)
            tokens = tree.tokens.clone()
            for row, lease in enumerate(leases):
                if stale[row]:
                    tokens[row, 1:] = pending[lease.sequence][1]
                pending[lease.sequence] = lease, tokens[row, 1:]
            return tree._replace(tokens=tokens)

        harm = damage(engine.runtime.upload(stale).bool()) if any(stale) else {}
        with wrapped({"worker:Worker.draft": draft, **harm}):
            return call(engine, leases)

    return {"engine:Engine.decode": decode}


@fault("vllm-project/vllm#30916", Basis.ANALOGUE, Phase.DRAFT, crashes=True)
def drafts_survive_preemption() -> Wrappers:
    """A resumed request verifies its old drafts, and building the mask fails on one that the grammar now forbids."""

    def without_a_state(stale: Tensor) -> Wrappers:
        def node_states(call: EngineCall, masks: Masks, seats: Tensor, tree: Tree) -> Any:
            states = call(masks, seats, tree)
            refused = masks.transitions[seats[:, None], states.gather(1, tree.parents), tree.tokens] == FORBIDDEN
            return states.masked_fill(refused & tree.drafts & stale[:, None], masks.transitions.shape[1])

        return {"sampling.masks:Masks.node_states": node_states}

    return _drafts_kept(lambda _, lease, before: lease is not before and lease.request.constraint, without_a_state)


@fault("vllm-project/vllm#38711", Basis.ANALOGUE, Phase.DRAFT)
def drafts_repeated_near_the_limit() -> Wrappers:
    """Near the length limit the plain path verifies MTP's last drafts again, and the recurrent state runs over them."""

    def near_the_limit(engine: Engine, lease: Lease, before: Lease) -> bool:
        settings, room = engine.settings, engine.limits.max_len - len(lease.sequence.tokens)
        affected = settings.drafter == "mtp" and not settings.overlap and engine.target.states is not None
        return affected and room <= settings.num_steps

    def not_rolled_back(stale: Tensor) -> Wrappers:
        def compact(call: EngineCall, worker: Worker, batch: Batch, nodes: PerToken, accepted: Accepted) -> Any:
            states = nodes.states[:, -1:].where(stale[:, None, None], nodes.states)
            return call(worker, batch, nodes._replace(states=states), accepted)

        return {"worker:Worker.compact": compact}

    return _drafts_kept(near_the_limit, not_rolled_back)
