"""The settle half of a step: reading its results on the host, where numpy indexes much faster than torch."""

from dataclasses import dataclass

from specparity.engine.recorder import Recorder
from specparity.engine.runtime import Download
from specparity.engine.scheduler import Scheduler
from specparity.engine.sequence import Chunk, Lease, Plan
from specparity.engine.stops import Stops
from specparity.engine.trace import Decoded, DraftTree, Prefilled
from specparity.engine.tree import Tree
from specparity.engine.worker import Result


@dataclass(frozen=True)
class InFlight:
    step: int
    plan: Plan
    results: Download[tuple[Result | None, Result | None]]
    """Of the chunks and of the decodes."""


def draft_tree(tree: Tree, row: int) -> DraftTree:
    size = int(tree.sizes[row])
    tokens, parents, scores = (field[row].tolist()[:size] for field in (tree.tokens, tree.parents, tree.scores))
    expanded = tuple(tuple(token for token in path if token >= 0) for path in tree.expanded[row].tolist())
    return DraftTree(tuple(tokens), (-1, *parents[1:]), tuple(scores), expanded)


class Settler:
    def __init__(self, scheduler: Scheduler, stops: Stops, recorder: Recorder) -> None:
        self.scheduler, self.stops, self.recorder = scheduler, stops, recorder

    def settle(self, launched: InFlight) -> None:
        chunks, decodes = launched.results.wait()
        first_row = 0
        for row, chunk in enumerate(launched.plan.chunks):
            if chunks and self.is_current(chunk.lease):
                self.settle_chunk(chunk, chunks, row, first_row)
            first_row += chunk.end - chunk.start
        for row, lease in enumerate(launched.plan.decodes):
            if decodes and self.is_current(lease):
                self.settle_decode(lease, decodes, row)

    def is_current(self, lease: Lease) -> bool:
        """A request may have finished, been aborted or been preempted since the step was launched."""
        return lease.live

    def settle_chunk(self, chunk: Chunk, result: Result, row: int, first_row: int) -> None:
        lease, sequence = chunk.lease, chunk.lease.sequence
        if result.logits is not None:
            self.recorder.emit(Prefilled, lease.request.id, chunk.start, chunk.end, result.logits[row, 0].numpy())
        if result.prompt_logprobs is not None and lease.request.prompt_logprobs:
            scored = max(0, min(chunk.end, len(lease.request.prompt) - 1) - chunk.start)
            logprobs = result.prompt_logprobs[first_row : first_row + scored].tolist()
            sequence.prompt_logprobs[chunk.start : chunk.start + scored] = logprobs
        if chunk.emits:
            self.emit_tokens(lease, result, row)
        lease.settled = chunk.end
        self.conclude(lease)

    def settle_decode(self, lease: Lease, result: Result, row: int) -> None:
        sequence = lease.sequence
        if self.recorder.on:
            self.record_decode(lease, result, row)
        lease.steps_in_flight -= 1
        sequence.accept_lengths.append(int(result.counts.numpy()[row]) - 1)
        sequence.drafted += int(result.drafted.numpy()[row])
        self.emit_tokens(lease, result, row)
        lease.settled = len(sequence.tokens) - 1
        self.conclude(lease)

    def emit_tokens(self, lease: Lease, result: Result, row: int) -> None:
        sequence, wanted = lease.sequence, lease.request.logprobs
        run = result.tokens.numpy()[row, : result.counts.numpy()[row]].tolist()
        kept, sequence.finish_reason = self.stops.cut(sequence, run)
        sequence.tokens += run[:kept]
        lease.tokens_in_flight -= 1
        if result.logprobs is not None and wanted is not None:
            chosen, top, top_ids = (field[row].tolist()[:kept] for field in result.logprobs)
            sequence.logprobs += chosen
            sequence.top_logprobs += [tuple(zip(*one, strict=True))[:wanted] for one in zip(top_ids, top, strict=True)]

    def conclude(self, lease: Lease) -> None:
        self.scheduler.caches.commit(lease)
        if lease.sequence.finish_reason:
            self.scheduler.release(lease, "finished")

    def record_decode(self, lease: Lease, result: Result, row: int) -> None:
        assert result.details is not None and result.logits is not None
        count, details = int(result.counts[row]), result.details
        path, tokens = (tuple(field[row].tolist()[:count]) for field in (details.path, result.tokens))
        finite = {name: tuple(rows[row].tolist()) for name, rows in details.finite.items()}
        tree, logits = draft_tree(details.tree, row), result.logits[row, :count].numpy()
        self.recorder.emit(
            Decoded, lease.request.id, len(lease.sequence.tokens) - 1, tree, path, tokens, logits, finite
        )
