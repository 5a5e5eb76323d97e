"""PARD: one causal pass over the new tokens and K - 1 masks gives all K drafts."""

from torch import Tensor

from specparity.engine.drafters.draft_model import load_model, reaching_further
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.model.storage import KVCache
from specparity.engine.rows import Batch, Span
from specparity.engine.tree import Tree


class Pard:
    shifted = False
    taps: tuple[int, ...] = ()

    def __init__(self, context: DraftContext) -> None:
        self.runtime, self.model = context.runtime, load_model(context)
        self.extra_rows = context.shape.num_steps
        self.mask_token = context.loader().checkpoint.token("pard_token", self.model.vocab_size)
        self.cache = KVCache(self.runtime, self.model.config, context.limits.pool_slots)
        self.seeds = self.runtime.unwritten(context.limits.seats, self.extra_rows, self.model.config.hidden)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        rows = reaching_further(self.model, batch, span, self.extra_rows)
        owners, roots = rows.span.owners, last + 1
        tokens = batch.tokens[owners, rows.positions].where(rows.span.offsets <= roots[owners], self.mask_token)
        states = self.model.forward(tokens, rows, self.cache).hidden
        predicting = rows.span.row(roots)[:, None] + self.runtime.arange(self.extra_rows)
        self.seeds.index_copy_(0, batch.seats, states[predicting])
        return states

    def draft(self, batch: Batch) -> Tree:
        logits = self.model.head(self.seeds[batch.seats].flatten(0, 1))
        logprobs, drafts = self.runtime.kernels.log_softmax(logits).unflatten(0, (-1, self.extra_rows)).max(-1)
        return Tree.chain(batch.roots, drafts, logprobs)


load = Pard
