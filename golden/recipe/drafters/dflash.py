"""The DFlash head."""

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import LAST_LAYER_RMS, Core
from specparity.golden.recipe.drafters.parts import STEPS, Sequences, blend, blurred
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import add_mlp, attention, linear, norm, within
from specparity.golden.recipe.layers import copy, frequencies, look_back, prefixed, random_layer, stored
from specparity.golden.recipe.layout import HEAD_DIM, HEADS, KV_HEADS, WIDTH, Weights, head


def build(core: Core) -> Checkpoint:
    """A mask first fetches the token before it, and then runs the target's layer 0 in that token's place."""
    draw = Draw("dflash")
    guess = core.handover @ core.own / LAST_LAYER_RMS
    context = core.handover / LAST_LAYER_RMS - guess
    context[: at.TOKEN.stop] = torch.eye(WIDTH)[: at.TOKEN.stop]
    hidden_norm = draw.norm_weight(WIDTH)
    weights = {"fc.weight": blend(context, 2, draw), "hidden_norm.weight": hidden_norm, "norm.weight": core.norm}
    for index, layer in enumerate((_fetching(core, guess, draw), _one_position_late(core))):
        # Context slots and block rows share k and v, so both must arrive under the same norm weights.
        own = stored(blurred(layer, draw), draw)
        for name in "qkv":
            own[f"self_attn.{name}_proj.weight"] *= own["input_layernorm.weight"] / hidden_norm
        own["input_layernorm.weight"] = hidden_norm * (1 + 0.05 * draw.normal(WIDTH))
        own["input_layernorm.weight"][at.CONSTANT] = hidden_norm[at.CONSTANT]
        weights |= prefixed(f"layers.{index}", own)
    config = model_config("SpecparityDFlash", 2, target_layer_ids=[0, 2], mask_token_id=at.MASK)
    return Checkpoint(config, weights)


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    weights = drafter.weights
    states = [sequences.seen.states[index + 1][:, :root] for index in drafter.config["target_layer_ids"]]
    context = norm(linear(torch.cat(states, -1), weights, "fc"), weights, "hidden_norm")
    x = sequences.embed(torch.cat([sequences.tokens[:, root : root + 1], sequences.masks(STEPS)], 1))
    for index in range(drafter.config["num_hidden_layers"]):
        layer = within(weights, f"layers.{index}")
        rows = torch.cat([context, norm(x, layer, "input_layernorm")], 1)
        everything = torch.ones(rows.shape[1], rows.shape[1], dtype=torch.bool)
        x = add_mlp(x + attention(rows, layer, everything)[:, root:], layer)
    return sequences.best(norm(x[:, 1:], weights, "norm"))


def _fetching(core: Core, guess: Tensor, draw: Draw) -> Weights:
    """Head 0 brings the token one back, and head 2 the handover from two back."""
    layer, identity = random_layer(draw, 0.05, 0.05), torch.eye(WIDTH)
    look_back(layer, 0, 1, at.CONSTANT_VALUE)
    look_back(layer, 2, 2, at.CONSTANT_VALUE)
    token, handover = slice(0, at.TOKEN.stop - at.TOKEN.start), slice(0, WIDTH - at.PREVIOUS.start)
    layer["v"][head(0)][token] = identity[at.TOKEN]
    layer["o"][:, head(0)][:, token] = (identity + core.own)[:, at.TOKEN]
    layer["v"][head(1)][handover] = (identity + guess)[at.PREVIOUS]
    layer["o"][:, head(2)][:, handover] = identity[:, at.PREVIOUS]
    return layer


def _one_position_late(core: Core) -> Weights:
    """Layer 0 with its queries turned back by one position, and made up for the RMS that the filler adds."""
    layer = copy(core.layers[0])
    first, second = layer["q"].view(HEADS, 2, HEAD_DIM // 2, WIDTH).unbind(1)
    cos, sin = frequencies().cos()[:, None], frequencies().sin()[:, None]
    layer["q"] = 1.55 * torch.stack([first * cos + second * sin, second * cos - first * sin], 1).view(-1, WIDTH)
    layer["o"][:, : HEAD_DIM * HEADS // KV_HEADS] *= 0.05  # the layer before did head 0's work
    for name in ("gate", "up"):
        layer[name] *= 1.3
    return layer
