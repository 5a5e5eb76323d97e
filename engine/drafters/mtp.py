"""Multi-token prediction: a whole layer over the normed embedding and the normed hidden state."""

import torch
from torch import Tensor

from specparity.engine.drafters.head import Head
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.model.layers import Attention, Layer
from specparity.engine.rows import Rows


class MTP(Head):
    def __init__(self, context: DraftContext) -> None:
        loader, hidden = context.loader(), context.target.config.hidden
        super().__init__(context, loader)
        self.enorm, self.hnorm, self.norm = loader.norm("enorm"), loader.norm("hnorm"), loader.norm("norm")
        self.eh_proj = loader.linear("eh_proj", hidden, 2 * hidden)
        self.input_norm = loader.norm("layers.0.input_layernorm")
        self.layer = Layer(loader, "layers.0", Attention(loader, "layers.0.self_attn", 0))

    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(self.embed(tokens)), self.hnorm(states)], 1))
        return self.norm(self.layer(self.input_norm(x), x, self.begin(rows)))


load = MTP
