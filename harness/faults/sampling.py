"""Faults in sampling, in constraints and in returned logprobs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specparity.harness.faults.definition import Basis, Call, Wrappers, fault, inside, wrapped
from specparity.harness.faults.triggers import settings_of
from specparity.harness.verdicts import Phase

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.rows import Batch, Span
    from specparity.engine.runtime import Runtime
    from specparity.engine.sampling.masks import Masks
    from specparity.engine.sampling.sampler import Sampler
    from specparity.engine.sequence import Sequence
    from specparity.engine.tree import Tree
    from specparity.engine.worker import Worker

REASONING = "vllm-project/vllm#44297"
_SAMPLE, _VERIFY = "sampling.sampler:Sampler.sample", "sampling.sampler:verify_by_sampling"
_LARGEST_CAPTURED_PREFILL = 512


@fault("NVIDIA/TensorRT-LLM#15098", Basis.INFERRED, Phase.ACCEPT)
def sampled_from_wrong_row() -> Wrappers:
    """Under sampling a node's children are tested against the row that it would have in a chain."""

    def sample(call: Call, sampler: Sampler, sequences: list[Sequence], batch: Batch, tree: Tree, rows: Tensor) -> Any:
        return call(sampler, sequences, batch, tree, rows.take_along_dim(tree.depths[..., None], 1))

    return {_SAMPLE: sample}


@fault("huggingface/transformers#32867", Basis.ANALOGUE, Phase.ACCEPT)
def greedy_draft_taken_as_sampled() -> Wrappers:
    """The chance of accepting a draft is divided by the drafter's probability of it, although it was not drawn."""

    def sample(call: Call, sampler: Sampler, sequences: list[Sequence], batch: Batch, tree: Tree, rows: Tensor) -> Any:
        own = (tree.scores - tree.scores.gather(1, tree.parents)).exp() * tree.drafts
        proposed = (own * 0).scatter_add(1, tree.parents, own)

        def verify(call: Call, probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Any:
            uniform = uniform.clone()
            uniform[..., 0] *= proposed
            return call(probabilities, drafted, uniform)

        with wrapped({_VERIFY: verify}):
            return call(sampler, sequences, batch, tree, rows)

    return {_SAMPLE: sample}


@fault("sgl-project/sglang#35771", Basis.OBSERVED, Phase.ACCEPT)
def zero_draw_accepts() -> Wrappers:
    """A draw of exactly 0 accepts a draft to which the target gives no probability."""

    def verify(call: Call, probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Any:
        tied = (uniform[..., 0] == 0) & drafted.any(-1)
        return drafted.long().argmax(-1).where(tied, call(probabilities, drafted, uniform))

    return {_VERIFY: verify}


@fault("sgl-project/sglang#37134", Basis.OBSERVED, Phase.ACCEPT)
def verifier_always_greedy() -> Wrappers:
    """Drafts are verified by argmax, whatever a request's temperature."""
    greedy: Wrappers = {_VERIFY: lambda call, probabilities, *rest: probabilities.argmax(-1)}
    return {"worker:Worker.decode": inside(greedy, lambda worker, *rest: worker.drafter)}


@fault("NVIDIA/TensorRT-LLM#19505", Basis.ANALOGUE, Phase.ACCEPT)
def unseeded_draws_by_row() -> Wrappers:
    """An unseeded request's draws depend on its row in the batch, so a later request in that row repeats them."""

    def draws(call: Call, runtime: Runtime, sequences: list[Sequence], positions: Tensor) -> Any:
        by_row = [
            replace(one, seed=row) if one.request.sampling.seed is None else one for row, one in enumerate(sequences)
        ]
        return call(runtime, by_row, positions)

    return {"sampling.sampler:draws": draws}


@fault(REASONING, Basis.OBSERVED, Phase.ACCEPT)
def grammar_decided_at_root() -> Wrappers:
    """A step that starts before the grammar binds masks no node, even after a draft has ended the free text."""

    def forbidden(call: Call, *args: Any) -> Any:
        mask = call(*args)
        return mask & mask[:, :1].any(-1, keepdim=True)

    return {"sampling.masks:Masks.forbidden": forbidden}


@fault(REASONING, Basis.OBSERVED, Phase.ACCEPT)
def bonus_unmasked_after_padding() -> Wrappers:
    """Where a request has fewer drafts than the batch has room for, its bonus token is chosen with no mask."""

    def forbidden(call: Call, masks: Masks, seats: Tensor, tree: Tree) -> Any:
        nodes, sizes = tree.tokens.shape[1], tree.sizes[:, None]
        unmasked = (masks.runtime.arange(nodes) == sizes - 1) & (sizes < nodes)
        return call(masks, seats, tree) & ~unmasked[..., None]

    return {"sampling.masks:Masks.forbidden": forbidden}


@fault("vllm-project/vllm#53520", Basis.ANALOGUE, Phase.PREFILL)
def drafter_overwrites_hidden_states() -> Wrappers:
    """With graphs, prompt logprobs of a small prefill come from a buffer that a draft head has written over."""
    written: list[Tensor] = []

    def extend(call: Call, *args: Any) -> Any:
        written[:] = [call(*args)]
        return written[0]

    def shares_a_buffer(worker: Worker, sequences: list[Sequence], batch: Batch, span: Span, *rest: Any) -> bool:
        settings, small = settings_of(worker), sum(span.widths) <= _LARGEST_CAPTURED_PREFILL
        return settings.graphs and settings.drafter in ("eagle", "eagle3", "mtp") and small

    def prompt_logprobs(call: Call, worker: Worker, batch: Batch, span: Span, hidden: Tensor) -> Any:
        return call(worker, batch, span, written[0])

    wrappers: Wrappers = {"drafters.head:Head.extend": extend, "worker:Worker.prompt_logprobs": prompt_logprobs}
    return {"worker:Worker.prefill": inside(wrappers, shares_a_buffer)}
