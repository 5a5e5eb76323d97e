"""What the drafters' recipes share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.core import FINAL_RMS, LAST_LAYER_RMS, Core
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import Pass, linear
from specparity.golden.recipe.layers import KV_WIDTH
from specparity.golden.recipe.layout import WIDTH, Weights

LEAK = 0.1  # how strongly keys and values read the hidden state, so that a wrong one shows in the draft KV
BLUR = 0.02
STEPS = 3


@dataclass(frozen=True)
class Sequences:
    """Tokens [batch, length] and what the target made of them."""

    target: Weights
    tokens: Tensor
    seen: Pass

    def embed(self, tokens: Tensor) -> Tensor:
        return self.target["model.embed_tokens.weight"][tokens]

    def best(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.target, "lm_head").argmax(-1)

    def masks(self, count: int) -> Tensor:
        return torch.full((len(self.tokens), count), at.MASK)


def head_chain(
    weights: Weights,
    sequences: Sequences,
    root: int,
    features: Tensor,
    step: Callable[[Weights, Tensor, Tensor], Tensor],
    best: Callable[[Tensor], Tensor],
) -> Tensor:
    """The `chain` of a head like EAGLE, whose `step` turns embeddings and hidden states into the next hidden states."""
    tokens = sequences.tokens[:, : root + 1]
    for _ in range(STEPS):
        out = step(weights, sequences.embed(tokens[:, 1:]), features)[:, -1:]
        features, tokens = torch.cat([features, out], 1), torch.cat([tokens, best(out)], 1)
    return tokens[:, -STEPS:]


def blurred(layer: Weights, draw: Draw) -> Weights:
    """A little noise in every weight, so that no block of a drafter is zero or equal to the target's."""
    noisy = {name: matrix + draw.matrix(len(matrix), matrix.shape[1], BLUR) for name, matrix in layer.items()}
    for name in ("o", "down"):
        noisy[name][at.CONSTANT] = 0
    return noisy


def leaking(core: Core, draw: Draw) -> Weights:
    layer = blurred(core.layers[0], draw)
    layer["k"] += draw.matrix(KV_WIDTH, WIDTH, LEAK, reads=at.PREVIOUS)
    layer["v"] += draw.matrix(KV_WIDTH, WIDTH, LEAK / 2, reads=at.PREVIOUS)
    return layer


def joining(core: Core, draw: Draw) -> Tensor:
    """[WIDTH, 2 WIDTH]: an embedding and the previous final hidden state, to that embedding with PREVIOUS filled in."""
    hidden = core.handover * FINAL_RMS / LAST_LAYER_RMS / core.norm + draw.matrix(WIDTH, WIDTH, BLUR, writes=at.FREE)
    return torch.cat([torch.eye(WIDTH), hidden], dim=1)


def blend(total: Tensor, count: int, draw: Draw) -> Tensor:
    """Blocks, one for each of several similar states, that sum to `total`: every state and their order matter."""
    rest = [draw.matrix(WIDTH, WIDTH, 0.3, writes=at.FREE) for _ in range(count - 1)]
    first = total - torch.stack(rest).sum(0)
    return torch.cat([first, *rest], dim=1)
