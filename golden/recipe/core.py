"""The dense target in plain form. Every other model is derived from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layers import (
    KV_WIDTH,
    QUERY_WIDTH,
    SHARP,
    look_back,
    prefixed,
    random_layer,
    stored,
)
from specparity.golden.recipe.layout import HEAD_DIM, MLP, VOCAB, WIDTH, Weights, head

# Typical RMS of the residual stream entering the last layer, and leaving it.
LAST_LAYER_RMS, FINAL_RMS = 1.41, 1.61
PREVIOUS_GAIN = 2.3
# The later layers are what drafters cannot know, so these two set the acceptance rate.
LATER_O_GAIN, LATER_DOWN_GAIN = 0.26, 0.2


@dataclass(frozen=True)
class Core:
    embedding: Tensor
    layers: tuple[Weights, ...]
    norm: Tensor
    head: Tensor  # expects a norm weight of 1
    handover: Tensor  # [WIDTH, WIDTH]: a normed state to what the next position gets in PREVIOUS

    @property
    def own(self) -> Tensor:
        """[WIDTH, WIDTH]: an embedding to what layer 0's self-attending head writes."""
        return self.layers[0]["o"][:, head(0)] @ self.layers[0]["v"][head(0)]

    def llama(self, layers: list[Weights]) -> Weights:
        """A whole causal model around stored layers."""
        weights = {
            "model.embed_tokens.weight": self.embedding,
            "model.norm.weight": self.norm,
            "lm_head.weight": self.head / self.norm,
        }
        for index, layer in enumerate(layers):
            weights |= prefixed(f"model.layers.{index}", layer)
        return weights

    def stored_layers(self) -> list[Weights]:
        draw = Draw("norms")
        return [stored(layer, draw) for layer in self.layers]


def make_core() -> Core:
    draw = Draw("core")
    embedding, first, lm_head = _embedding(draw), _first_layer(draw), _head(draw)
    later = [random_layer(draw, LATER_O_GAIN, LATER_DOWN_GAIN) for _ in range(at.LAYERS - 1)]
    handover = _add_previous_token_head(later[-1], draw)
    return Core(embedding, (first, *later), draw.norm_weight(WIDTH), lm_head, handover)


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix, dim=1)


def _embedding(draw: Draw) -> Tensor:
    length: float = (WIDTH - at.CONSTANT_VALUE**2) ** 0.5
    embedding = _unit_rows(draw.matrix(VOCAB, WIDTH, 1, reads=at.TOKEN)) * length
    embedding[at.MASK] = 0
    embedding[at.MASK, at.FILLER] = length
    embedding[:, at.CONSTANT] = at.CONSTANT_VALUE
    return embedding


def _head(draw: Draw) -> Tensor:
    rows = 4 * _unit_rows(draw.matrix(VOCAB, WIDTH, 1, reads=at.STATE) + draw.matrix(VOCAB, WIDTH, 0.1, reads=at.TOKEN))
    rows[[at.PAD, at.MASK]] *= 0.25  # keeps them out of greedy output
    return rows


def _first_layer(draw: Draw) -> Weights:
    """Head 0 attends to its own token, head 1 matters little, and heads 2 and 3 search the context."""
    token_gain = 0.72  # TOKEN holds the embedding's whole length in under half of the channels
    layer = {
        "q": draw.matrix(QUERY_WIDTH, WIDTH, SHARP * token_gain, reads=at.TOKEN),
        "k": draw.matrix(KV_WIDTH, WIDTH, SHARP * token_gain, reads=at.TOKEN),
        "v": draw.matrix(KV_WIDTH, WIDTH, token_gain, reads=at.TOKEN),
        "o": torch.zeros(WIDTH, QUERY_WIDTH),
        "gate": draw.matrix(MLP, WIDTH, 1, reads=at.WORK),
        "up": draw.matrix(MLP, WIDTH, 1, reads=at.WORK),
        "down": draw.matrix(WIDTH, MLP, 1, writes=at.CONTEXT) + draw.matrix(WIDTH, MLP, 0.4, writes=at.OWN),
    }
    look_back(layer, 0, 0, at.CONSTANT_VALUE)
    layer["v"][head(0), at.TOKEN] = token_gain * draw.orthogonal(HEAD_DIM, at.TOKEN.stop - at.TOKEN.start)
    layer["o"][at.OWN, head(0)] = 1.15 * draw.orthogonal(HEAD_DIM, at.OWN.stop - at.OWN.start).T
    searching = slice(head(2).start, QUERY_WIDTH)
    layer["o"] += draw.matrix(WIDTH, QUERY_WIDTH, 2.6, reads=searching, writes=at.CONTEXT)
    layer["o"] += draw.matrix(WIDTH, QUERY_WIDTH, 0.6, reads=searching, writes=at.OWN)
    layer["o"] += draw.matrix(WIDTH, QUERY_WIDTH, 0.15, reads=head(1), writes=at.WORK)
    return layer


def _add_previous_token_head(layer: Weights, draw: Draw) -> Tensor:
    """Make head 0 copy the previous position's OWN into PREVIOUS, and return that map."""
    size = at.OWN.stop - at.OWN.start
    look_back(layer, 0, 1, at.CONSTANT_VALUE / LAST_LAYER_RMS)
    layer["v"][:size] = layer["o"][:, :size] = 0
    layer["v"][:size, at.OWN] = draw.orthogonal(size, size)
    layer["o"][at.PREVIOUS, :size] = PREVIOUS_GAIN * draw.orthogonal(size, size)
    return layer["o"][:, :size] @ layer["v"][:size]
