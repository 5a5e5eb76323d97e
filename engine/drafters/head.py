"""What the heads share that pair the target's hidden state at i with token i + 1."""

from torch import Tensor

from specparity.engine.drafters.beam import BeamDrafter
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.layers import Loader, Pass
from specparity.engine.model.llama import FINAL
from specparity.engine.model.rotary import Rotary
from specparity.engine.rows import Batch, Rows, Span, causal_rows


def next_tokens(batch: Batch, rows: Rows) -> Tensor:
    """At the end of a chunk that is not the last, this is the prompt's next token and not a prediction."""
    return batch.tokens[rows.span.owners, rows.positions + 1]


class Head(BeamDrafter):
    shifted = True
    taps: tuple[int, ...] = (FINAL,)

    def __init__(self, context: DraftContext, loader: Loader) -> None:
        super().__init__(context, loader.config)
        layers = len(loader.config.layer_types)
        insist(layers == 1, f"{loader.checkpoint.folder} has {layers} layers, and a draft head must have one")
        self.target = context.target
        self.rotary = Rotary(loader.checkpoint, self.runtime, loader.config.head_dim, context.limits.positions)

    def begin(self, rows: Rows) -> Pass:
        return Pass(rows, self.cache, self.rotary.at(rows.positions))

    def project(self, features: Tensor) -> Tensor:
        """The target's features, in the form of the states that the head feeds back."""
        return features

    def logits(self, states: Tensor) -> Tensor:
        return self.target.head(states)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        rows = causal_rows(span, batch.lengths, batch.draft_slots)
        states = self.forward(next_tokens(batch, rows), self.project(features), rows)
        self.seeds.index_copy_(0, batch.seats, states[span.row(last)])
        return states
