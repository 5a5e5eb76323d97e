"""EAGLE: one layer with no input or final norm, over a projection of the embedding and the hidden state."""

import torch
from torch import Tensor

from specparity.engine.drafters.head import Head, lm_head_of
from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.model.layers import Attention, Layer
from specparity.engine.rows import Rows


class Eagle(Head):
    def __init__(self, context: DraftContext) -> None:
        loader, hidden = context.loader(), context.target.config.hidden
        super().__init__(context, loader)
        self.fc = loader.linear("fc", hidden, 2 * hidden)
        self.layer = Layer(loader, "layers.0", Attention(loader, "layers.0.self_attn", 0))
        self.head = lm_head_of(loader, self.target, self.target.vocab_size)

    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        x = self.fc(torch.cat([self.embed(tokens), states], 1))
        return self.layer(x, x, self.begin(rows))


load = Eagle
