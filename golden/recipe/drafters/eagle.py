"""The EAGLE head."""

import torch
from torch import Tensor

from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import FINAL_RMS, Core
from specparity.golden.recipe.drafters.parts import Sequences, head_chain, joining, leaking
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import add_mlp, attention, causal, linear, within
from specparity.golden.recipe.layers import prefixed, stored
from specparity.golden.recipe.layout import WIDTH, Weights


def build(core: Core) -> Checkpoint:
    draw = Draw("eagle")
    layer = leaking(core, draw)
    # With no final norm, the stream is kept in the scale of the target's normed state throughout.
    scale = core.norm / FINAL_RMS
    for name in ("q", "k", "v"):
        layer[name] /= scale
    for name in ("gate", "up"):
        layer[name] /= core.norm
    for name in ("o", "down"):
        layer[name] *= scale[:, None]
    weights = stored(layer, draw)
    input_norm = weights.pop("input_layernorm.weight")
    for name in "qkv":
        weights[f"self_attn.{name}_proj.weight"] *= input_norm
    fc = {"fc.weight": scale[:, None] * joining(core, draw), "fc.bias": torch.zeros(WIDTH)}
    return Checkpoint(model_config("LlamaForCausalLMEagle", 1), fc | prefixed("layers.0", weights))


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    return head_chain(drafter.weights, sequences, root, sequences.seen.hidden[:, :root], _step, sequences.best)


def _step(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    x, layer = linear(torch.cat([embedded, features], -1), weights, "fc"), within(weights, "layers.0")
    return add_mlp(x + attention(x, layer, causal(x.shape[1])), layer)
