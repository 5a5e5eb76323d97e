"""EAGLE-3: three of the target's hidden states, and a vocabulary that may be smaller than the target's."""

import torch
from torch import Tensor
from torch.nn import Identity

from specparity.engine.drafters.head import Head, draft_vocabulary, lm_head_of
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.layers import Attention, Layer
from specparity.engine.rows import Rows

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def tapped_layers(checkpoint: Checkpoint, layers: int) -> tuple[int, ...]:
    """Ids at the top level name layers' inputs, as in vLLM. Under `eagle_config` they name outputs, as in SGLang."""
    nested = [number + 1 for number in checkpoint.setting("eagle_config", {}).get(_LAYER_IDS) or ()]
    taps = checkpoint.numbers(_LAYER_IDS, ()) or tuple(nested) or (2, layers // 2, layers - 3)
    insist(all(0 <= tap <= layers for tap in taps), f"{checkpoint.folder} reads layers {taps} of only {layers}")
    return taps


def _is_set(checkpoint: Checkpoint, flag: str) -> bool:
    return bool(checkpoint.setting(flag, False) or checkpoint.setting("eagle_config", {}).get(flag))


class Eagle3(Head):
    def __init__(self, context: DraftContext) -> None:
        loader, target = context.loader(), context.target
        super().__init__(context, loader)
        checkpoint, hidden = loader.checkpoint, loader.config.hidden
        self.taps, width = tapped_layers(checkpoint, target.depth), target.config.hidden
        joined = len(self.taps) * width
        self.joined_norm = loader.norm("input_norm", joined) if _is_set(checkpoint, "norm_before_fc") else Identity()
        self.tap_norms = []
        if _is_set(checkpoint, "fc_norm"):
            self.tap_norms = [loader.norm(f"fc_norm.{number}", width) for number in range(len(self.taps))]
        self.fc = loader.linear("fc", hidden, joined)

        self.token_norm = loader.norm("layers.0.input_layernorm")
        self.state_norm = loader.norm("layers.0.hidden_norm")
        self.norm_before_residual = _is_set(checkpoint, "norm_before_residual")
        self.layer = Layer(loader, "layers.0", Attention(loader, "layers.0.self_attn", 0, inputs=2 * hidden))

        # The final norm runs once: with `norm_output` on the state that is fed back, and otherwise before the logits.
        final, feeds_back_normed = loader.norm("norm"), _is_set(checkpoint, "norm_output")
        self.output_norm = final if feeds_back_normed else Identity()
        self.norm = Identity() if feeds_back_normed else final
        self.ids = draft_vocabulary(loader, target)
        self.head = lm_head_of(loader, target, len(self.ids))

    def project(self, features: Tensor) -> Tensor:
        features = self.joined_norm(features)
        if self.tap_norms:
            parts = zip(self.tap_norms, features.chunk(len(self.taps), 1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], 1)
        return self.fc(features)

    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        normed = self.state_norm(states)
        both = torch.cat([self.token_norm(self.embed(tokens)), normed], 1)
        output: Tensor = self.output_norm(
            self.layer(both, normed if self.norm_before_residual else states, self.begin(rows))
        )
        return output

    def logits(self, states: Tensor) -> Tensor:
        return self.head(self.norm(states))

    def target_ids(self, ids: Tensor) -> Tensor:
        return self.ids[ids]


load = Eagle3
