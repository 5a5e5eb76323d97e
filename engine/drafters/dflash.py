"""DFlash: a block of masks that all see each other, and a context projected from the target's hidden states."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from specparity.engine.drafters.head import draft_vocabulary, embedding_of, lm_head_of
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.layers import Attention, Layer, Loader, Pass
from specparity.engine.model.rotary import Rotary
from specparity.engine.model.storage import KVCache
from specparity.engine.rows import Batch, Span, causal_rows
from specparity.engine.tree import Tree


def causal_layers(loader: Loader) -> list[bool]:
    """Where a row of the block sees no later one: in the sliding layers, unless the config says otherwise."""
    setting = loader.checkpoint.setting
    stated = setting("is_causal", setting("causal", False if setting("sliding_window_non_causal", False) else None))
    return [window is not None if stated is None else stated for window in loader.config.windows]


class DFlash:
    shifted = False

    def __init__(self, context: DraftContext) -> None:
        loader, self.target, self.runtime = context.loader(), context.target, context.runtime
        checkpoint, config = loader.checkpoint, loader.config
        self.extra_rows = context.shape.num_steps
        self.mask_token = checkpoint.token("mask_token_id", self.target.vocab_size)
        self.taps = tuple(number + 1 for number in checkpoint.numbers("target_layer_ids"))
        inside = all(0 <= tap <= self.target.depth for tap in self.taps)
        insist(inside, f"{checkpoint.folder} reads a layer that the target lacks")
        self.embedding, self.ids = embedding_of(loader, self.target), draft_vocabulary(loader, self.target)
        self.head = lm_head_of(loader, self.target, len(self.ids))
        self.causal = causal_layers(loader)
        for causal, window in zip(self.causal, config.windows, strict=True):
            # The kernels count a window back from a row's last key, which is the row's own only in a causal layer.
            insist(
                causal or window is None or window >= context.limits.positions,
                f"{checkpoint.folder}: the reference engine does not support a window of {window} in a layer that is "
                f"not causal, for sequences of {context.limits.positions} positions",
            )
        self.fc = loader.linear("fc", config.hidden, len(self.taps) * self.target.config.hidden)
        self.context_norm, self.norm = loader.norm("hidden_norm"), loader.norm("norm")
        numbers = range(config.kv_layers)
        self.attentions = [Attention(loader, f"layers.{n}.self_attn", n, config.windows[n]) for n in numbers]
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
        ordered = Pass(rows, self.cache, self.rotary.at(rows.positions))
        rows = replace(rows, layout=replace(rows.layout, prefix_lens=batch.lengths[span.owners] + width))
        whole = Pass(rows, self.cache, ordered.angles)
        x = self.embedding.index_select(0, F.pad(batch.roots, (0, width - 1), value=self.mask_token).flatten())
        for norm, layer, causal in zip(self.input_norms, self.layers, self.causal, strict=True):
            x = layer(norm(x), x, ordered if causal else whole)
        logprobs = self.runtime.kernels.log_softmax(self.head(self.norm(x))).unflatten(0, (-1, width))
        logprobs, drafts = logprobs[:, 1:].max(-1)
        return Tree.chain(batch.roots, self.ids[drafts], logprobs)


load = DFlash
