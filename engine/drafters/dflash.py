"""DFlash: a block of masks that all see each other, and a context projected from the target's hidden states."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from specparity.engine.cache.storage import KVCache
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.layers import Attention, Layer, Pass
from specparity.engine.model.rotary import Rotary
from specparity.engine.rows import Batch, Span, causal_rows
from specparity.engine.tree import Tree


class DFlash:
    shifted = False

    def __init__(self, context: DraftContext) -> None:
        loader, self.target, self.runtime = context.loader(), context.target, context.runtime
        checkpoint, config = loader.checkpoint, loader.config
        self.extra_rows = context.shape.num_steps
        self.mask_token = checkpoint.token("mask_token_id", self.target.vocab_size)
        self.taps = tuple(number + 1 for number in checkpoint.setting("target_layer_ids"))
        insist(max(self.taps) <= self.target.depth, f"{checkpoint.folder} reads a layer that the target lacks")
        self.fc = loader.linear("fc", config.hidden, len(self.taps) * self.target.config.hidden)
        self.context_norm, self.norm = loader.norm("hidden_norm"), loader.norm("norm")
        numbers = range(config.kv_layers)
        self.attentions = [Attention(loader, f"layers.{n}.self_attn", n) for n in numbers]
        self.layers = [Layer(loader, f"layers.{n}", self.attentions[n]) for n in numbers]
        self.input_norms = [loader.norm(f"layers.{n}.input_layernorm") for n in numbers]
        self.rotary = Rotary(checkpoint, self.runtime, config.head_dim, context.limits.positions)
        self.cache = KVCache(self.runtime, config, context.limits.pool_slots)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        rows = causal_rows(span, batch.lengths, batch.draft_slots)
        rows = replace(rows, write_slots=rows.write_slots.where(span.offsets <= last[span.owners], 0))
        context, current = self.context_norm(self.fc(features)), Pass(rows, self.cache, self.rotary.at(rows.positions))
        for attention in self.attentions:
            attention.store(context, current)
        return context

    def draft(self, batch: Batch) -> Tree:
        """The block's own KV lies just after the context, where the next `extend` or block overwrites it."""
        width = self.extra_rows + 1
        span = Span.uniform(self.runtime, batch, width)
        rows = causal_rows(span, batch.lengths, batch.draft_slots)
        rows = replace(rows, layout=replace(rows.layout, prefix_lens=batch.lengths[span.owners] + width))
        current = Pass(rows, self.cache, self.rotary.at(rows.positions))
        x = self.target.embed(F.pad(batch.roots, (0, width - 1), value=self.mask_token).flatten())
        for norm, layer in zip(self.input_norms, self.layers, strict=True):
            x = layer(norm(x), x, current)
        logprobs = self.runtime.kernels.log_softmax(self.target.head(self.norm(x))).unflatten(0, (-1, width))
        logprobs, drafts = logprobs[:, 1:].max(-1)
        return Tree.chain(batch.roots, drafts, logprobs)


load = DFlash
