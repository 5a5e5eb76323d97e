"""A smaller language model that reads tokens alone."""

from torch import Tensor

from specparity.engine.drafters.beam import BeamDrafter
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.llama import Llama
from specparity.engine.rows import Batch, Rows, Span, causal_rows


def load_model(context: DraftContext) -> Llama:
    checkpoint = context.loader().checkpoint
    model = Llama(checkpoint, context.runtime, context.limits.positions)
    ours, theirs = model.vocab_size, context.target.vocab_size
    insist(ours == theirs, f"the drafter {checkpoint.folder} has {ours} tokens, and the target {theirs}")
    insist(not model.recurrent, f"the drafter {checkpoint.folder} has recurrent layers, which only a target may have")
    return model


def reaching_further(model: Llama, batch: Batch, span: Span, extra_rows: int) -> Rows:
    """The target's rows and some more, since a plain stream must read the root to predict what follows it."""
    wider = Span.of(model.runtime, tuple(width + extra_rows for width in span.widths))
    return causal_rows(wider, batch.lengths, batch.draft_slots)


class DraftModel(BeamDrafter):
    shifted = False
    taps: tuple[int, ...] = ()

    def __init__(self, context: DraftContext) -> None:
        self.model = load_model(context)
        super().__init__(context, self.model.config)

    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        return self.model.forward(tokens, rows, self.cache).hidden

    def logits(self, states: Tensor) -> Tensor:
        return self.model.head(states)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        rows = reaching_further(self.model, batch, span, self.extra_rows)
        states = self.forward(batch.tokens[rows.span.owners, rows.positions], features, rows)
        self.seeds.index_copy_(0, batch.seats, states[rows.span.row(last + 1)])
        return states


load = DraftModel
