"""Faults that spoil drafts. Verification hides them from the tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, inside, wrapped
from specparity.harness.faults.triggers import overlapped_ngram, reads_hidden_states, settings_of

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.drafters.beam import Lanes
    from specparity.engine.drafters.protocol import DraftContext
    from specparity.engine.model.checkpoint import Checkpoint
    from specparity.engine.rows import Batch, Span
    from specparity.engine.runtime import Runtime
    from specparity.engine.sequence import Sequence
    from specparity.engine.worker import Worker


@fault("sgl-project/sglang#8409", Basis.OBSERVED, Phase.DRAFT)
def lanes_keep_their_history() -> Wrappers:
    """After a level is ranked, each lane still attends to what it wrote itself, not to its new node's ancestors."""

    def follow(call: EngineCall, lanes: Lanes, parents: Tensor) -> Any:
        followed = call(lanes, parents)
        return followed._replace(history=lanes.history.expand_as(followed.history))

    return {"drafters.beam:follow": follow}


@fault("sgl-project/sglang#26800", Basis.OBSERVED, Phase.DRAFT_EXTEND)
def chunk_ends_with_prediction() -> Wrappers:
    """At the end of a chunk that is not the last, the drafter reads the target's prediction for the prompt's token."""
    predictions: list[Tensor] = []

    def choose(call: EngineCall, *args: Any) -> Any:
        predictions[:] = [call(*args)]
        return predictions[0]

    def draft_chunks(call: EngineCall, worker: Worker, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Any:
        tokens = batch.tokens.scatter(1, (batch.lengths + last + 1)[:, None], predictions[0])
        return call(worker, batch._replace(tokens=tokens), span, features, last)

    wrappers: Wrappers = {"sampling.sampler:Sampler.choose": choose, "worker:Worker.draft_chunks": draft_chunks}
    return {"worker:Worker.prefill": inside(wrappers, lambda worker, *rest: reads_hidden_states(worker))}


@fault("vllm-project/vllm#16370", Basis.ANALOGUE, Phase.DRAFT)
def no_slots_for_drafts() -> Wrappers:
    """Draft steps have pages only for what the target has read, and past that block they write to the scratch page."""

    def draft(call: EngineCall, worker: Worker, batch: Batch, lora: bool) -> Any:
        if reads_hidden_states(worker):
            size, positions = settings_of(worker).page_size, worker.runtime.arange(batch.draft_slots.shape[1])
            reserved = positions // size <= (batch.lengths[:, None] - 1) // size
            batch = batch._replace(draft_slots=batch.draft_slots.where(reserved, positions % size))
        return call(worker, batch, lora)

    return {"worker:Worker.draft": draft}


@fault("vllm-project/vllm#48894", Basis.OBSERVED, Phase.DRAFT_EXTEND, crashes=True)
def draft_rotary_table_short() -> Wrappers:
    """A draft head's rotary table ends at its own checkpoint's position limit, which is below the target's."""

    def rotary(call: EngineCall, checkpoint: Checkpoint, runtime: Runtime, head_dim: int, positions: int) -> Any:
        return call(checkpoint, runtime, head_dim, min(positions, checkpoint.size("max_position_embeddings")))

    return {"drafters.head:Rotary": rotary}


@fault("NVIDIA-NeMo/Automodel#2447", Basis.OBSERVED, Phase.DRAFT)
def draft_ids_not_mapped() -> Wrappers:
    """The ids of a reduced draft vocabulary are read as the target's, without their offsets."""

    def stored(call: EngineCall, checkpoint: Checkpoint, name: str, *shape: int) -> Any:
        tensor = call(checkpoint, name, *shape)
        return tensor * 0 if name == "d2t" else tensor

    return {"model.checkpoint:Checkpoint.stored": stored}


@fault("sgl-project/sglang#25015", Basis.OBSERVED, Phase.DRAFT)
def draft_positions_one_high() -> Wrappers:
    """Each pass of EAGLE's draft loop is rotated for the next position, while prefill and draft-extend are right."""

    def tree_rows(call: EngineCall, *args: Any) -> Any:
        rows = call(*args)
        return replace(rows, positions=rows.positions + 1)

    shifted = inside({"drafters.beam:tree_rows": tree_rows}, lambda drafter, *rest: drafter.shifted)
    return {"drafters.beam:BeamDrafter.expand": shifted}


@fault("vllm-project/vllm#54373", Basis.OBSERVED, Phase.DRAFT_EXTEND)
def draft_takes_target_rotary_layout() -> Wrappers:
    """The drafter rotates in the target's pairs, not in those that it was trained with."""

    def load_drafter(call: EngineCall, name: str, context: DraftContext) -> Any:
        interleaved = any(getattr(layer.mixer, "interleaved", False) for layer in context.target.layers)
        with wrapped({"model.layers:is_interleaved": lambda *_: interleaved}):
            return call(name, context)

    return {"engine:load_drafter": load_drafter}


@fault("NVIDIA-NeMo/Automodel#2920", Basis.OBSERVED, Phase.DRAFT_EXTEND)
def draft_rotary_base_ignored() -> Wrappers:
    """A draft head rotates with the default base, whatever its own config says."""

    def setting(call: EngineCall, checkpoint: Checkpoint, name: str, *default: Any) -> Any:
        return default[0] if name == "rope_theta" else call(checkpoint, name, *default)

    return {"drafters.head:Rotary": inside({"model.checkpoint:Checkpoint.setting": setting})}


@fault("sgl-project/sglang#17260", Basis.INFERRED, Phase.DRAFT)
def ngram_corpus_one_step_behind() -> Wrappers:
    """With overlap, the newest tokens are looked up in a corpus that lacks those of the step in flight."""

    def decode(call: EngineCall, worker: Worker, sequences: list[Sequence], *rest: Any) -> Any:
        def draft(call: EngineCall, worker: Worker, batch: Batch, lora: bool) -> Any:
            from specparity.engine.drafters.ngram import LONGEST_MATCH

            tree, runtime = call(worker, batch, lora), worker.runtime
            settled = runtime.upload([len(sequence.tokens) - 1 for sequence in sequences])
            places, steps = runtime.arange(batch.tokens.shape[1]), tree.tokens.shape[1] - 1
            matching, ends = places < settled[:, None], settled
            for back in range(LONGEST_MATCH):
                wanted = batch.tokens.gather(1, (batch.lengths[:, None] - back).clamp(min=0))
                matching = matching & (places >= back) & (batch.tokens.roll(back, 1) == wanted)
                ends = (places * matching).amax(1).where(matching.any(1), ends)
            tokens = batch.tokens.gather(1, ends[:, None] + runtime.arange(steps + 1))
            tokens[:, :1] = batch.roots
            return tree._replace(tokens=tokens, sizes=1 + (settled - ends).clamp(max=steps))

        with wrapped({"worker:Worker.draft": draft} if sequences and overlapped_ngram(worker) else {}):
            return call(worker, sequences, *rest)

    return {"worker:Worker.decode": decode}
