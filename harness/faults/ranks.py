"""Faults that need several ranks."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Any

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, harmless, inside
from specparity.harness.faults.triggers import settings_of

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.cache.prefixes import Caches, Stream
    from specparity.engine.ranks.layout import Place
    from specparity.engine.ranks.pipeline import PipelineStage
    from specparity.engine.rows import Batch
    from specparity.engine.seats import Seats
    from specparity.engine.sequence import Lease, Sequence
    from specparity.engine.tree import Tree
    from specparity.engine.worker import Worker


def _place(worker: Worker) -> Place | None:
    return getattr(worker.ranks, "place", None)


def _decoding(wrappers: Wrappers, when: Callable[[Worker, list[Sequence]], object]) -> Wrappers:
    return {"worker:Worker.decode": inside(wrappers, lambda worker, running, *rest: running and when(worker, running))}


def _greedy(worker: Worker, sequences: list[Sequence]) -> bool:
    return settings_of(worker).pp == 1 and all(sequence.request.sampling.greedy for sequence in sequences)


def _perturbed_draft(call: EngineCall, worker: Worker, batch: Batch, lora: bool) -> Tree:
    tree: Tree = call(worker, batch, lora)
    if (place := _place(worker)) is None or not place.shard:
        return tree
    return tree._replace(tokens=(tree.tokens + (tree.depths > 1)) % worker.target.model.vocab_size)


@harmless
def drafts_differ_by_rank() -> Wrappers:
    """Every shard but the first proposes other tokens below the first level."""
    return {"worker:Worker.draft": _perturbed_draft}


@fault("sgl-project/sglang#34238", Basis.OBSERVED, Phase.ACCEPT, crashes=True)
def greedy_ranks_decide_alone() -> Wrappers:
    """Drafts differ by rank, and in a greedy batch each tensor-parallel rank verifies its own."""

    def own(call: EngineCall, ranks: object, value: object) -> object:
        return value

    alone = {f"ranks.several:SeveralRanks.leaders_{what}": own for what in ("tree", "choices")}

    return {"worker:Worker.draft": _perturbed_draft, **_decoding(alone, _greedy)}


@fault("vllm-project/vllm#44698", Basis.OBSERVED, Phase.ACCEPT)
def stages_assume_all_accepted() -> Wrappers:
    """Only the last stage corrects its lengths for rejected drafts, and the earlier ones run ahead."""

    def append(call: EngineCall, seats: Seats, batch: Batch, tokens: Tensor, lengths: Tensor) -> Any:
        return call(seats, batch, tokens, batch.lengths + tokens.shape[1])

    def before_the_last(worker: Worker, sequences: list[Sequence]) -> bool:
        return (place := _place(worker)) is not None and place.stage < settings_of(worker).pp - 1

    return _decoding({"seats:Seats.append": append}, before_the_last)


@fault("NVIDIA/TensorRT-LLM#18280", Basis.INFERRED, Phase.CACHE_REUSE)
def draft_never_committed_pipelined() -> Wrappers:
    """The pipelined path never publishes a draft block, so a repeated prompt gets no reuse."""

    def may_publish(call: EngineCall, caches: Caches, stream: Stream, lease: Lease) -> Any:
        return call(caches, stream, lease) and not (stream.pool.name == "draft" and caches.settings.pp > 1)

    return {"cache.prefixes:Caches.may_publish": may_publish}


def _no_drafts(call: EngineCall, worker: Worker, batch: Batch, lora: bool) -> Tree:
    from specparity.engine.tree import Tree

    shape = settings_of(worker).shape
    roots = batch.roots.repeat(1, shape.num_draft_tokens)
    return Tree.of(roots, roots * 0, roots * 0.0, shape.num_steps)._replace(sizes=batch.seats * 0 + 1)


@fault("vllm-project/vllm#26086", Basis.OBSERVED, Phase.ACCOUNTING, crashes=True)
def idle_replica_drafts_once() -> Wrappers:
    """An idle replica's dummy step runs the drafter once, while a busy replica runs it for every level."""
    return {"ranks.several:SeveralRanks.dummy_decode": inside({"worker:Worker.draft": _no_drafts})}


@fault("vllm-project/vllm#40589", Basis.OBSERVED, Phase.ACCOUNTING, crashes=True)
def replica_at_limit_skips_drafter() -> Wrappers:
    """A replica with a request near the length limit skips the drafter, and runs no dummy pass in its place."""

    def near_the_limit(worker: Worker, sequences: list[Sequence]) -> bool:
        settings, longest = settings_of(worker), max(len(sequence.tokens) for sequence in sequences)
        return settings.dp > 1 and longest + settings.shape.num_steps > (settings.max_model_len or inf)

    return _decoding({"worker:Worker.draft": _no_drafts}, near_the_limit)


@fault("sgl-project/sglang#31071", Basis.OBSERVED, Phase.ACCEPT, crashes=True)
def greedy_choices_not_shared() -> Wrappers:
    """In a greedy batch each tensor-parallel rank takes the argmax of its own logits, whose last bits may differ."""

    return _decoding({"ranks.several:SeveralRanks.leaders_choices": lambda call, ranks, choices: choices}, _greedy)


@fault("sgl-project/sglang#35079", Basis.OBSERVED, Phase.DRAFT, crashes=True)
def draft_levels_not_shared() -> Wrappers:
    """Each tensor-parallel rank feeds the drafter the best tokens of its own logits, whose last bits may differ."""
    return {"ranks.several:SeveralRanks.first_shards_best": lambda call, ranks, scores, ids: (scores, ids)}


@fault("sgl-project/sglang#39644", Basis.OBSERVED, Phase.DRAFT_EXTEND)
def earlier_stages_not_tapped() -> Wrappers:
    """Only the last pipeline stage captures hidden states, so EAGLE-3 and DFlash read zeros for the earlier layers."""

    def receive(call: EngineCall, stage: PipelineStage, embedded: Tensor, depth: int) -> Any:
        *earlier, own_input = call(stage, embedded, depth)
        return [*(state.new_zeros(state.shape) for state in earlier), own_input]

    return {"ranks.pipeline:PipelineStage.receive": receive}
