"""The launch half of a step. On one rank it runs on the device alone and never waits for a result."""

from typing import NamedTuple

from torch import Tensor

from specparity.engine.drafters.protocol import Drafter
from specparity.engine.graphs.runner import GraphRunner
from specparity.engine.model.llama import PerToken
from specparity.engine.ranking import take
from specparity.engine.recorder import Recorder
from specparity.engine.rows import Batch, Span, causal_rows
from specparity.engine.sampling.logprobs import Logprobs, logprobs_of
from specparity.engine.sampling.sampler import Sampler
from specparity.engine.seats import Seats
from specparity.engine.sequence import Sequence
from specparity.engine.target import Target
from specparity.engine.trace import Forward, GraphKey, GraphKind
from specparity.engine.tree import Accepted, Tree, accept, committed_tokens, compact


class Details(NamedTuple):
    """What only the trace needs of a decode pass."""

    tree: Tree
    path: Tensor
    finite: dict[str, Tensor]


class Result(NamedTuple):
    tokens: Tensor
    """[B, n], of which each request's first `counts` are new."""
    counts: Tensor
    drafted: Tensor
    logprobs: Logprobs | None
    logits: Tensor | None
    """[B, n, V], for the trace."""
    prompt_logprobs: Tensor | None = None
    """[T]: of the token after each row of a prefill."""
    details: Details | None = None


class Worker:
    def __init__(
        self, target: Target, drafter: Drafter | None, seats: Seats, sampler: Sampler, graphs: GraphRunner
    ) -> None:
        self.target, self.drafter, self.seats, self.sampler, self.graphs = target, drafter, seats, sampler, graphs
        self.runtime, self.ranks = target.runtime, target.runtime.ranks
        self.recorder: Recorder = graphs.recorder

    def decode(self, sequences: list[Sequence], batch: Batch, lora: bool) -> Result:
        tree = self.ranks.leaders_tree(self.draft(batch, lora))
        logits, nodes = self.verify(batch, tree, lora)
        choices = self.ranks.leaders_choices(self.sampler.choose(sequences, batch, tree, logits))
        accepted = accept(tree, choices)
        tokens, counts = committed_tokens(tree, choices, accepted), accepted.accept_length + 1
        committed = self.compact(batch, nodes, accepted)
        self.sampler.advance(sequences, batch, tokens, counts)
        batch = batch._replace(tokens=self.seats.append(batch, tokens, batch.lengths + counts))
        self.ranks.advanced([sequence.request.id for sequence in sequences], counts, self.seats.lengths[batch.seats])
        extended = self.extend(batch, committed.features, accepted.accept_length, lora)

        result = self.result(sequences, compact(logits, accepted), tokens, counts, tree)
        if not self.recorder.on:
            return result
        passes = {"verify": logits} if extended is None else {"verify": logits, "draft_extend": extended}
        finite = {name: (rows * 0).sum(-1) == 0 for name, rows in passes.items()}
        return result._replace(details=Details(tree, accepted.path, finite))

    def draft(self, batch: Batch, lora: bool) -> Tree:
        if (drafter := self.drafter) is None:
            return Tree.root(batch.roots)
        return self.graphs.run(
            GraphKey("draft", len(batch.seats), lora), lambda _, padded: drafter.draft(padded), batch
        )

    def verify(self, batch: Batch, tree: Tree, lora: bool) -> tuple[Tensor, PerToken]:
        kind: GraphKind = "verify" if self.drafter else "decode"
        self.recorder.emit(Forward, "target", tree.tokens.numel(), not self.graphs.sealed)
        return self.graphs.run(GraphKey(kind, len(batch.seats), lora), self.target.verify, batch, tree)

    def compact(self, batch: Batch, nodes: PerToken, accepted: Accepted) -> PerToken:
        """Brings all that belongs to the accepted nodes to the front of each request's block."""
        committed = PerToken(*(compact(per_node, accepted) for per_node in nodes))
        if self.drafter:
            self.target.move_kv(batch, accepted)
        span = Span.uniform(self.runtime, batch, accepted.path.shape[1])
        self.target.keep(batch, span, PerToken(*(x.flatten(0, 1) for x in committed)), accepted.accept_length)
        return committed

    def extend(self, batch: Batch, features: Tensor, last: Tensor, lora: bool) -> Tensor | None:
        """Under a graph a request has as many rows as the tree has nodes, and otherwise only those of a path."""
        if self.drafter is None:
            return None
        if self.graphs.size_for(len(last)):
            rows = self.runtime.arange(self.graphs.rows).clamp(max=features.shape[1] - 1)
            features = take(features, rows.expand(len(last), -1))
        key = GraphKey("draft_extend", len(last), lora)
        states = self.graphs.run(key, self.extend_rows, batch, features, last)
        self.recorder.emit(Forward, "draft", len(states) * states.shape[1], not self.graphs.sealed)
        return states

    def extend_rows(self, lora: bool, batch: Batch, features: Tensor, last: Tensor) -> Tensor:
        assert self.drafter is not None
        span = Span.uniform(self.runtime, batch, features.shape[1])
        states = self.drafter.extend(batch, span, features.flatten(0, 1), last)
        return states.reshape(len(last), -1, states.shape[1])

    def prefill(self, sequences: list[Sequence], batch: Batch, span: Span, emits: list[bool], lora: bool) -> Result:
        last, counts = self.runtime.upload([[width - 1 for width in span.widths], emits])
        computed = self.read_chunks(batch, span, last, lora)

        ends = batch._replace(lengths=batch.lengths + last)
        tree, logits = Tree.root(ends.roots), self.target.model.head(computed.hidden[span.row(last)])[:, None]
        known = ends.tokens.gather(1, ends.lengths[:, None] + 1)
        choices = self.ranks.leaders_choices(self.sampler.choose(sequences, ends, tree, logits))
        tokens = choices.where(counts[:, None] > 0, known)
        self.sampler.advance(sequences, batch, tokens, counts)
        batch = batch._replace(tokens=self.seats.append(ends, tokens, ends.lengths + 1))
        self.draft_chunks(batch, span, computed.features, last)

        result = self.result(sequences, logits, tokens, counts, tree)
        if any(sequence.request.prompt_logprobs for sequence in sequences):
            return result._replace(prompt_logprobs=self.prompt_logprobs(batch, span, computed.hidden))
        return result

    def read_chunks(self, batch: Batch, span: Span, last: Tensor, lora: bool) -> PerToken:
        rows = causal_rows(span, batch.lengths, batch.target_slots)
        self.recorder.emit(Forward, "target", len(span.owners), not self.graphs.sealed)
        computed = self.target.forward(lora, batch, batch.tokens[span.owners, rows.positions], rows)
        self.target.keep(batch, span, computed, last)
        return computed

    def draft_chunks(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> None:
        if self.drafter:
            states = self.drafter.extend(batch, span, features, last)
            self.recorder.emit(Forward, "draft", len(states), not self.graphs.sealed)

    def prompt_logprobs(self, batch: Batch, span: Span, hidden: Tensor) -> Tensor:
        following = batch.tokens[span.owners, batch.lengths[span.owners] + span.offsets + 1]
        return logprobs_of(self.runtime, self.target.model.head(hidden), following, 0).chosen

    def result(self, sequences: list[Sequence], logits: Tensor, tokens: Tensor, counts: Tensor, tree: Tree) -> Result:
        wanted = [sequence.request.logprobs for sequence in sequences if sequence.request.logprobs is not None]
        logprobs = logprobs_of(self.runtime, logits, tokens, max(wanted)) if wanted else None
        return Result(tokens, counts, tree.sizes - 1, logprobs, logits if self.recorder.on else None)
