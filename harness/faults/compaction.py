"""Faults in bringing the accepted path to the front of a request's block."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault
from specparity.harness.faults.triggers import under_overlap

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.model.llama import PerToken
    from specparity.engine.rows import Batch
    from specparity.engine.target import Target
    from specparity.engine.tree import Accepted
    from specparity.engine.worker import Worker

TREES = "sgl-project/sglang#26866"
OVERLAPPED_TREES = "sgl-project/sglang#15360"


def _counting(like: Tensor, count: int) -> Tensor:
    return like.new_ones(count).cumsum(0) - 1


def _leading(accepted: Accepted) -> Accepted:
    """As many nodes, taken from the front. In a chain those are the accepted ones."""
    places = _counting(accepted.path, accepted.path.shape[1])
    return accepted._replace(path=places.minimum(accepted.accept_length[:, None]))


def _strided(accepted: Accepted, stride: int) -> Accepted:
    """The table of paths read as if a row had `stride` entries. A read past its end wraps around."""
    table = accepted.path.flatten()
    places = _counting(table, len(accepted.path) * stride) % len(table)
    return accepted._replace(path=table[places].view(-1, stride))


@fault(TREES, Basis.OBSERVED, Phase.COMPACT)
def path_not_compacted() -> Wrappers:
    """Tokens and hidden states are taken from the first nodes of a tree, not from the accepted ones."""
    return dict.fromkeys(
        ("tree:compact", "worker:compact"), lambda call, per_node, accepted: call(per_node, _leading(accepted))
    )


@fault(TREES, Basis.OBSERVED, Phase.COMPACT)
def kv_not_moved() -> Wrappers:
    """The accepted nodes' KV stays where verification wrote it."""
    return {"target:Target.move_kv": lambda call, target, batch, accepted: call(target, batch, _leading(accepted))}


@fault(TREES, Basis.OBSERVED, Phase.COMPACT)
def kv_move_stride() -> Wrappers:
    """The KV move reads as many entries for a request as the tree has nodes, from a table only a path wide."""
    nodes = 0

    def compact(call: EngineCall, worker: Worker, batch: Batch, per_node: PerToken, accepted: Accepted) -> Any:
        nonlocal nodes
        nodes = per_node.hidden.shape[1]
        return call(worker, batch, per_node, accepted)

    def move_kv(call: EngineCall, target: Target, batch: Batch, accepted: Accepted) -> Any:
        return call(target, batch, _strided(accepted, nodes))

    return {"worker:Worker.compact": compact, "target:Target.move_kv": move_kv}


@fault(TREES, Basis.OBSERVED, Phase.ACCEPT)
def bonus_token_stride() -> Wrappers:
    """The last accepted node is looked up with the tree's size as the row stride, so the bonus token is another's."""
    return {"tree:bonus_tokens": lambda call, choices, accepted: call(choices, _strided(accepted, choices.shape[1]))}


@fault(
    TREES,
    Basis.REVIEW,
    Phase.COMPACT,
    inside_only="Our clients do not ask for routed experts, and neither vLLM nor SGLang loads our target with them.",
)
def routing_not_compacted() -> Wrappers:
    """Experts and an indexer's choices are returned for the first nodes of a tree, not for the accepted ones."""

    def compact(call: EngineCall, per_node: Tensor, accepted: Accepted) -> Any:
        is_routing = not per_node.is_floating_point()
        return call(per_node, _leading(accepted) if is_routing else accepted)

    return {"worker:compact": compact}


@fault(OVERLAPPED_TREES, Basis.OBSERVED, Phase.COMPACT)
def overlap_takes_leading_nodes() -> Wrappers:
    """Only the overlapped path treats a tree as a chain, and packs neither tokens, hidden states nor KV."""
    return under_overlap({**path_not_compacted.wrappers(), **kv_not_moved.wrappers()})


@fault(OVERLAPPED_TREES, Basis.OBSERVED, Phase.ACCEPT)
def overlap_bonus_token_stride() -> Wrappers:
    """Only the overlapped path finds each request's last accepted node with the wrong row stride."""
    return under_overlap(bonus_token_stride.wrappers())


@fault("NVIDIA/TensorRT-LLM#10343", Basis.ANALOGUE, Phase.DRAFT_EXTEND)
def draft_keeps_rejected_sibling() -> Wrappers:
    """The drafter's cache continues from a tree's first nodes, so a rejected sibling displaces an accepted node."""

    def compact(call: EngineCall, worker: Worker, batch: Batch, nodes: PerToken, accepted: Accepted) -> Any:
        from specparity.engine.ranking import take

        return call(worker, batch, nodes, accepted)._replace(features=take(nodes.features, _leading(accepted).path))

    return {"worker:Worker.compact": compact}
