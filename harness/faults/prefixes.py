"""Faults in reusing a prefix across the target's and the drafter's caches."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, inside, wrapped
from specparity.harness.faults.triggers import reads_hidden_states

if TYPE_CHECKING:
    from specparity.engine.cache.prefixes import Caches, Stream
    from specparity.engine.engine import Engine
    from specparity.engine.rows import Batch
    from specparity.engine.sequence import Chunk, Lease, Sequence
    from specparity.engine.settings import Settings
    from specparity.engine.worker import Worker

DRAFT_REUSE = "NVIDIA/TensorRT-LLM#18280"


def _drafts(stream: Stream) -> bool:
    return stream.pool.name == "draft"


def _fresh_draft_pages(call: EngineCall, stream: Stream, lease: Lease) -> Any:
    return call(stream, replace(lease, settled=0) if _drafts(stream) else lease)


@fault(DRAFT_REUSE, Basis.OBSERVED, Phase.CACHE_REUSE)
def prefix_not_backed_by_draft() -> Wrappers:
    """The target's match alone decides the hit, and the drafter gets unwritten pages for the skipped prefix."""

    def match(call: EngineCall, stream: Stream, sequence: Sequence, end: int) -> Any:
        return end if _drafts(stream) else call(stream, sequence, end)

    return {"cache.prefixes:Stream.match": match, "cache.prefixes:Stream.attach": _fresh_draft_pages}


@fault("sgl-project/sglang#19897", Basis.INFERRED, Phase.CACHE_REUSE)
def overlap_draft_prefix_unwritten() -> Wrappers:
    """After a hit on the overlapped path, an EAGLE drafter attends to prefix positions that nothing has written."""
    fresh = {"cache.prefixes:Stream.attach": _fresh_draft_pages}
    return {
        "engine:Engine.step": inside(fresh, lambda one: one.settings.overlap and reads_hidden_states(one.worker)),
    }


def _other_stream(*drafters: str) -> Wrappers:
    def build_caches(call: EngineCall, settings: Settings, *rest: Any) -> Any:
        caches = call(settings, *rest)
        for stream in filter(_drafts, caches.streams):
            stream.shifted ^= settings.drafter in drafters
        return caches

    return {"engine:build_caches": build_caches}


@fault(
    DRAFT_REUSE,
    Basis.REVIEW,
    Phase.CACHE_REUSE,
    inside_only="It shortens a hit by one token's block, as servers do by design for any drafter.",
)
def pard_keys_shifted() -> Wrappers:
    """PARD's blocks are keyed by the shifted stream, so a fork at a block boundary loses a reusable block."""
    return _other_stream("pard")


@fault(DRAFT_REUSE, Basis.REVIEW, Phase.CACHE_REUSE)
def eagle_keys_plain() -> Wrappers:
    """EAGLE's blocks are keyed by the plain stream, so a fork at a block boundary reuses the other prompt's block."""
    return _other_stream("eagle", "eagle3")


@fault(DRAFT_REUSE, Basis.REVIEW, Phase.DRAFT_EXTEND)
def draft_reads_stale_bounds() -> Wrappers:
    """The draft cache prepares a chunk from the last step's start, so the end of the chunk has no draft pages."""
    last_starts: WeakKeyDictionary[Lease, int] = WeakKeyDictionary()

    def prefill(call: EngineCall, engine: Engine, chunks: list[Chunk]) -> Any:
        lags = [chunk.start - last_starts.get(chunk.lease, 0) for chunk in chunks]
        ends = [chunk.end - lag if lag else engine.limits.positions for chunk, lag in zip(chunks, lags, strict=True)]
        last_starts.update((chunk.lease, chunk.start) for chunk in chunks)

        def draft_chunks(call: EngineCall, worker: Worker, batch: Batch, *rest: Any) -> Any:
            prepared = worker.runtime.arange(batch.draft_slots.shape[1]) < worker.runtime.upload(ends)[:, None]
            return call(worker, batch._replace(draft_slots=batch.draft_slots * prepared), *rest)

        with wrapped({"worker:Worker.draft_chunks": draft_chunks}):
            return call(engine, chunks)

    return {"engine:Engine.prefill": prefill}


@fault(
    DRAFT_REUSE,
    Basis.REVIEW,
    Phase.CACHE_REUSE,
    inside_only="A hit needs the target's blocks too, and those are still published by the policy.",
)
def draft_published_early() -> Wrappers:
    """Draft blocks are published after every chunk, whatever the commit policy says."""
    return {
        "cache.prefixes:Caches.may_publish": lambda call, caches, stream, lease: (
            call(caches, stream, lease) or _drafts(stream)
        )
    }


def _never_committed(overlap: bool) -> Wrappers:
    def may_publish(call: EngineCall, caches: Caches, stream: Stream, lease: Lease) -> Any:
        return call(caches, stream, lease) and not (_drafts(stream) and caches.settings.overlap == overlap)

    return {"cache.prefixes:Caches.may_publish": may_publish}


@fault(DRAFT_REUSE, Basis.INFERRED, Phase.CACHE_REUSE)
def draft_never_committed_plain() -> Wrappers:
    """The plain path never publishes a draft block, so a repeated prompt gets no reuse."""
    return _never_committed(overlap=False)


@fault(DRAFT_REUSE, Basis.INFERRED, Phase.CACHE_REUSE)
def draft_never_committed_overlap() -> Wrappers:
    """The overlapped path never publishes a draft block, so a repeated prompt gets no reuse."""
    return _never_committed(overlap=True)


@fault("vllm-project/vllm#30931", Basis.OBSERVED, Phase.CACHE_REUSE)
def adapter_keyed_by_name() -> Wrappers:
    """Blocks are keyed by an adapter's name, so other weights under the same name reuse them."""
    return {"cache.prefixes:salt": lambda call, sequence: call(sequence) and sequence.request.adapter.encode()}
