"""Faults in sampling, in constraints and in returned logprobs."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from specparity.engine.settings import PARALLEL_DRAFTERS
from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, inside, wrapped
from specparity.harness.faults.triggers import overlapped_ngram, settings_of

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.rows import Batch, Span
    from specparity.engine.runtime import Runtime
    from specparity.engine.sampling.masks import Masks
    from specparity.engine.sampling.sampler import Sampler
    from specparity.engine.sequence import Sequence
    from specparity.engine.stops import Stops
    from specparity.engine.tree import Tree
    from specparity.engine.worker import Worker

REASONING = "vllm-project/vllm#44297"
_SAMPLE, _VERIFY = "sampling.sampler:Sampler.sample", "sampling.sampler:verify_by_sampling"
_DECODE, _CHOOSE = "worker:Worker.decode", "sampling.sampler:Sampler.choose"
_FORBIDDEN = "sampling.masks:Masks.forbidden"
_ONE_ENGINE_DRAFTERS = ("eagle3", "mtp", *PARALLEL_DRAFTERS)
_LARGEST_CAPTURED_PREFILL = 512


@fault("NVIDIA/TensorRT-LLM#15098", Basis.INFERRED, Phase.ACCEPT)
def sampled_from_wrong_row() -> Wrappers:
    """Under sampling a node's children are tested against the row that it would have in a chain."""

    def sample(
        call: EngineCall, sampler: Sampler, sequences: list[Sequence], batch: Batch, tree: Tree, rows: Tensor
    ) -> Any:
        return call(sampler, sequences, batch, tree, rows.take_along_dim(tree.depths[..., None], 1))

    return {_SAMPLE: sample}


@fault("huggingface/transformers#32867", Basis.ANALOGUE, Phase.ACCEPT)
def greedy_draft_taken_as_sampled() -> Wrappers:
    """The chance of accepting a draft is divided by the drafter's probability of it, although it was not drawn."""

    def sample(
        call: EngineCall, sampler: Sampler, sequences: list[Sequence], batch: Batch, tree: Tree, rows: Tensor
    ) -> Any:
        own = (tree.scores - tree.scores.gather(1, tree.parents)).exp() * tree.drafts
        proposed = (own * 0).scatter_add(1, tree.parents, own)

        def verify(call: EngineCall, probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Any:
            uniform = uniform.clone()
            uniform[..., 0] *= proposed
            return call(probabilities, drafted, uniform)

        with wrapped({_VERIFY: verify}):
            return call(sampler, sequences, batch, tree, rows)

    return {_SAMPLE: sample}


@fault(
    "sgl-project/sglang#35771",
    Basis.OBSERVED,
    Phase.ACCEPT,
    inside_only="No API scripts a draw, and one of exactly 0 comes once in millions of steps.",
)
def zero_draw_accepts() -> Wrappers:
    """A draw of exactly 0 accepts a draft to which the target gives no probability."""

    def verify(call: EngineCall, probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Any:
        tied = (uniform[..., 0] == 0) & drafted.any(-1)
        return drafted.long().argmax(-1).where(tied, call(probabilities, drafted, uniform))

    return {_VERIFY: verify}


@fault("sgl-project/sglang#37134", Basis.OBSERVED, Phase.ACCEPT)
def verifier_always_greedy() -> Wrappers:
    """Drafts are verified by argmax, whatever a request's temperature."""
    greedy: Wrappers = {_VERIFY: lambda call, probabilities, *rest: probabilities.argmax(-1)}
    return {_DECODE: inside(greedy, lambda worker, *rest: worker.drafter)}


@fault("NVIDIA/TensorRT-LLM#19505", Basis.ANALOGUE, Phase.ACCEPT)
def unseeded_draws_by_row() -> Wrappers:
    """An unseeded request's draws depend on its row in the batch, so a later request in that row repeats them."""

    def draws(call: EngineCall, runtime: Runtime, sequences: list[Sequence], positions: Tensor) -> Any:
        by_row = [
            replace(one, seed=row) if one.request.sampling.seed is None else one for row, one in enumerate(sequences)
        ]
        return call(runtime, by_row, positions)

    return {"sampling.sampler:draws": draws}


@fault(REASONING, Basis.OBSERVED, Phase.ACCEPT)
def grammar_decided_at_root() -> Wrappers:
    """A step that starts before the grammar binds masks no node, even after a draft has ended the free text."""

    def forbidden(call: EngineCall, *args: Any) -> Any:
        mask = call(*args)
        return mask & mask[:, :1].any(-1, keepdim=True)

    return {_FORBIDDEN: forbidden}


@fault(REASONING, Basis.OBSERVED, Phase.ACCEPT)
def bonus_unmasked_after_padding() -> Wrappers:
    """Where a request has fewer drafts than the batch has room for, its bonus token is chosen with no mask."""

    def forbidden(call: EngineCall, masks: Masks, seats: Tensor, tree: Tree) -> Any:
        nodes, sizes = tree.tokens.shape[1], tree.sizes[:, None]
        unmasked = (masks.runtime.arange(nodes) == sizes - 1) & (sizes < nodes)
        return call(masks, seats, tree) & ~unmasked[..., None]

    return {_FORBIDDEN: forbidden}


@fault("vllm-project/vllm#53520", Basis.ANALOGUE, Phase.PREFILL)
def drafter_overwrites_hidden_states() -> Wrappers:
    """With graphs, prompt logprobs of a small prefill come from a buffer that a draft head has written over."""
    written: list[Tensor] = []

    def extend(call: EngineCall, *args: Any) -> Any:
        written[:] = [call(*args)]
        return written[0]

    def shares_a_buffer(worker: Worker, sequences: list[Sequence], batch: Batch, span: Span, *rest: Any) -> bool:
        settings, small = settings_of(worker), sum(span.widths) <= _LARGEST_CAPTURED_PREFILL
        return settings.graphs and settings.drafter in ("eagle", "eagle3", "mtp") and small

    def prompt_logprobs(call: EngineCall, worker: Worker, batch: Batch, span: Span, hidden: Tensor) -> Any:
        return call(worker, batch, span, written[0])

    wrappers: Wrappers = {"drafters.head:Head.extend": extend, "worker:Worker.prompt_logprobs": prompt_logprobs}
    return {"worker:Worker.prefill": inside(wrappers, shares_a_buffer)}


@fault("vllm-project/vllm#37506", Basis.OBSERVED, Phase.ACCEPT, crashes=True)
def finished_grammar_verified_again() -> Wrappers:
    """A grammar that ends on an ignored EOS inside an accepted run is taken for live, and asked for another mask."""
    ended: WeakSet[Sequence] = WeakSet()

    def cut(call: EngineCall, stops: Stops, sequence: Sequence, run: list[int]) -> Any:
        first_end = next((count for count, token in enumerate(run, 1) if token in stops.eos_tokens), len(run))
        if sequence.request.constraint and first_end < len(run) and stops.eos_tokens.isdisjoint(sequence.output):
            ended.add(sequence)
        return call(stops, sequence, run)

    def forbidden(call: EngineCall, masks: Masks, seats: Tensor, tree: Tree) -> Any:
        # With no state left the lookup fails on the host, so a GPU stays usable.
        spent = copy(masks)
        spent.transitions = masks.transitions[:, :0]
        return call(spent, seats, tree)

    return {
        "stops:Stops.cut": cut,
        _CHOOSE: inside({_FORBIDDEN: forbidden}, lambda _, sequences, *rest: not ended.isdisjoint(sequences)),
    }


@fault("NVIDIA/TensorRT-LLM#17033", Basis.OBSERVED, Phase.ACCEPT)
def capture_sampling_outlives_capture() -> Wrappers:
    """A replayed step in which any request samples gives every row the temperature, top-k and top-p of the capture."""

    def as_captured(sequence: Sequence) -> Sequence:
        sampling = replace(sequence.request.sampling, temperature=0.7, top_k=50, top_p=0.9)
        return replace(sequence, request=replace(sequence.request, sampling=sampling))

    def choose(call: EngineCall, sampler: Sampler, sequences: list[Sequence], *rest: Any) -> Any:
        return call(sampler, [as_captured(sequence) for sequence in sequences], *rest)

    def replays_sampling(worker: Worker, sequences: list[Sequence], *rest: Any) -> bool:
        captured = settings_of(worker).drafter in _ONE_ENGINE_DRAFTERS and worker.graphs.size_for(len(sequences))
        return bool(captured) and not all(sequence.request.sampling.greedy for sequence in sequences)

    return {_DECODE: inside({_CHOOSE: choose}, replays_sampling)}


@fault("sgl-project/sglang#40244", Basis.OBSERVED, Phase.ACCEPT)
def dflash_output_not_penalized() -> Wrappers:
    """Under DFlash the penalties count neither the committed output nor the earlier drafts of the block."""

    def penalize(call: EngineCall, runtime: Runtime, sequences: list[Sequence], batch: Batch, *rest: Any) -> Any:
        prompt_ends = runtime.upload([len(sequence.request.prompt) - 1 for sequence in sequences])
        return call(runtime, sequences, batch._replace(lengths=prompt_ends), *rest)

    wrappers: Wrappers = {
        "sampling.sampler:penalize": penalize,
        "sampling.penalties:drafted_counts": lambda call, *args: call(*args) * 0,
    }
    return {_DECODE: inside(wrappers, lambda worker, *rest: settings_of(worker).drafter == "dflash")}


@fault("vllm-project/vllm#49738", Basis.OBSERVED, Phase.ACCEPT)
def masks_shift_after_short_draft() -> Wrappers:
    """With overlap, a constrained request's short n-gram draft makes the later ones read their masks rows too early."""

    def choose(call: EngineCall, sampler: Sampler, sequences: list[Sequence], *rest: Any) -> Any:
        rows = [row for row, sequence in enumerate(sequences) if sequence.request.constraint]

        def forbidden(call: EngineCall, masks: Masks, seats: Tensor, tree: Tree) -> Any:
            mask, constrained = call(masks, seats, tree), masks.runtime.upload(rows)
            sizes = tree.sizes[constrained]
            sources = (sizes.cumsum(0) - sizes)[:, None] + masks.runtime.arange(mask.shape[1])
            return mask.index_copy(0, constrained, mask[constrained].flatten(0, 1)[sources])

        with wrapped({_FORBIDDEN: forbidden}):
            return call(sampler, sequences, *rest)

    return {_DECODE: inside({_CHOOSE: choose}, overlapped_ngram)}
