"""The MTP head."""

import torch
from torch import Tensor

from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import Core
from specparity.golden.recipe.drafters.parts import Sequences, head_chain, joining, leaking
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import add_mlp, attention, causal, linear, norm, within
from specparity.golden.recipe.layers import prefixed, stored
from specparity.golden.recipe.layout import HEAD_DIM, WIDTH, Weights

PREVIOUS_RMS = 1.24  # of an embedding with PREVIOUS filled in


def build(core: Core) -> Checkpoint:
    draw = Draw("mtp")
    layer = leaking(core, draw)
    for name in "qkv":
        layer[name] *= PREVIOUS_RMS
    for name in "qk":
        layer[name] = layer[name].view(-1, 2, HEAD_DIM // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)
    enorm, hnorm = draw.norm_weight(WIDTH), draw.norm_weight(WIDTH)
    weights = {
        "enorm.weight": enorm,
        "hnorm.weight": hnorm,
        "eh_proj.weight": joining(core, draw) / torch.cat([enorm, hnorm]),
        "norm.weight": core.norm,
    }
    config = model_config("SpecparityMtp", 1, rope_interleave=True)
    return Checkpoint(config, weights | prefixed("layers.0", stored(layer, draw)))


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    return head_chain(drafter.weights, sequences, root, sequences.seen.hidden[:, :root], _step, sequences.best)


def _step(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    joined = torch.cat([norm(embedded, weights, "enorm"), norm(features, weights, "hnorm")], -1)
    x, layer = linear(joined, weights, "eh_proj"), within(weights, "layers.0")
    x = x + attention(norm(x, layer, "input_layernorm"), layer, causal(x.shape[1]), interleaved=True)
    return norm(add_mlp(x, layer), weights, "norm")
