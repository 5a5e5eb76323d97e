"""What the heads share that pair the target's hidden state at i with token i + 1."""

from dataclasses import replace

from torch import Tensor

from specparity.engine.drafters.beam import BeamDrafter
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.layers import Linear, Loader, Pass
from specparity.engine.model.llama import FINAL, Llama
from specparity.engine.model.rotary import Rotary
from specparity.engine.rows import Batch, Rows, Span, causal_rows


def next_tokens(batch: Batch, rows: Rows) -> Tensor:
    """At the end of a chunk that is not the last, this is the prompt's next token and not a prediction."""
    return batch.tokens[rows.span.owners, rows.positions + 1]


def embedding_of(loader: Loader, target: Llama) -> Tensor:
    """The head's own if it stores one, and otherwise the target's."""
    if loader.has("embed_tokens"):
        return loader.weight("embed_tokens.weight", target.vocab_size, loader.config.hidden)
    return target.embedding


def lm_head_of(loader: Loader, target: Llama, vocab_size: int) -> Linear:
    """The head's own if it stores one or needs one, and otherwise the target's."""
    if loader.has("lm_head") or (vocab_size, loader.config.hidden) != (target.vocab_size, target.config.hidden):
        return loader.head("lm_head", vocab_size)
    return target.head


def draft_vocabulary(loader: Loader, target: Llama) -> Tensor:
    """The target's token for each of the head's logits."""
    checkpoint = loader.checkpoint
    ids = loader.runtime.arange(checkpoint.size("draft_vocab_size", target.vocab_size))
    if len(ids) != target.vocab_size:
        ids = ids + checkpoint.stored("d2t", len(ids)).to(ids)
        inside = (ids >= 0) & (ids < target.vocab_size)
        insist(inside.all(), f"d2t in {checkpoint.folder} leads outside the target's vocabulary")
    return ids


class Head(BeamDrafter):
    shifted = True
    taps: tuple[int, ...] = (FINAL,)

    def __init__(self, context: DraftContext, loader: Loader) -> None:
        super().__init__(context, loader.config)
        layers = len(loader.config.layer_types)
        insist(
            layers == 1,
            f"{loader.checkpoint.folder} has {layers} layers, which the reference engine does not support: "
            "a draft head must have one",
        )
        self.target, (self.window,) = context.target, loader.config.windows
        self.embedding, self.head = embedding_of(loader, self.target), self.target.head
        self.rotary = Rotary(loader.checkpoint, self.runtime, loader.config.head_dim, context.limits.positions)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    def begin(self, rows: Rows) -> Pass:
        if self.window:
            rows = replace(rows, layout=replace(rows.layout, window=self.window))
        return Pass(rows, self.cache, self.rotary.at(rows.positions))

    def project(self, features: Tensor) -> Tensor:
        """The target's features, in the form of the states that the head feeds back."""
        return features

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        rows = causal_rows(span, batch.lengths, batch.draft_slots)
        states = self.forward(next_tokens(batch, rows), self.project(features), rows)
        self.seeds.index_copy_(0, batch.seats, states[span.row(last)])
        return states
