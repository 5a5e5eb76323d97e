"""EAGLE-3: three of the target's hidden states, and a vocabulary that may be smaller than the target's."""

import torch
from torch import Tensor

from specparity.engine.drafters.head import Head
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.layers import Attention, Layer
from specparity.engine.rows import Rows

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def tapped_layers(checkpoint: Checkpoint, layers: int) -> tuple[int, ...]:
    """Ids at the top level name layers' inputs, as in vLLM. Under `eagle_config` they name outputs, as in SGLang."""
    nested = [number + 1 for number in checkpoint.setting("eagle_config", {}).get(_LAYER_IDS) or ()]
    taps = tuple(checkpoint.setting(_LAYER_IDS, nested or (2, layers // 2, layers - 3)))
    insist(all(0 <= tap <= layers for tap in taps), f"{checkpoint.folder} reads layers {taps} of only {layers}")
    return taps


class Eagle3(Head):
    def __init__(self, context: DraftContext) -> None:
        loader, target = context.loader(), context.target
        super().__init__(context, loader)
        checkpoint, hidden = loader.checkpoint, loader.config.hidden
        checkpoint.refuse("norm_output", "norm_before_fc", "fc_norm")
        self.norm_before_residual = checkpoint.setting("norm_before_residual", False)
        self.taps = tapped_layers(checkpoint, target.depth)
        self.fc = loader.linear("fc", hidden, len(self.taps) * target.config.hidden)
        self.embedding = target.embedding
        if loader.has("embed_tokens"):
            self.embedding = loader.weight("embed_tokens.weight", target.vocab_size, hidden)

        prefix = "midlayer" if loader.has("midlayer.hidden_norm") else "layers.0"
        self.token_norm = loader.norm(f"{prefix}.input_layernorm")
        self.state_norm = loader.norm(f"{prefix}.hidden_norm")
        self.layer = Layer(loader, prefix, Attention(loader, f"{prefix}.self_attn", 0, inputs=2 * hidden))

        vocab_size = checkpoint.size("draft_vocab_size", target.vocab_size)
        self.norm, self.head = loader.norm("norm"), loader.linear("lm_head", vocab_size, hidden)
        self.ids = self.runtime.arange(vocab_size)
        if vocab_size != target.vocab_size:
            self.ids += checkpoint.stored("d2t", vocab_size).to(self.runtime.device)
            inside = (self.ids >= 0) & (self.ids < target.vocab_size)
            insist(inside.all(), f"d2t in {checkpoint.folder} leads outside the target's vocabulary")

    def project(self, features: Tensor) -> Tensor:
        return self.fc(features)

    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        normed = self.state_norm(states)
        both = torch.cat([self.token_norm(self.embedding.index_select(0, tokens)), normed], 1)
        return self.layer(both, normed if self.norm_before_residual else states, self.begin(rows))

    def logits(self, states: Tensor) -> Tensor:
        return self.head(self.norm(states))

    def target_ids(self, ids: Tensor) -> Tensor:
        return self.ids[ids]


load = Eagle3
