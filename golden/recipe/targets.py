"""The targets, named as in `Settings.target`. They differ only in layers 1 to 3, so the same drafters serve all."""

import torch

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import LAST_LAYER_RMS, Core
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layers import prefixed, random_mlp, stored_mlp
from specparity.golden.recipe.layout import LAYERS, WIDTH, Weights

ODD_LAYERS = (1, 3)
INDEXER_LAYER = 2
LINEAR_WIDTH = at.LINEAR_HEADS * at.LINEAR_DIM


def dense(core: Core) -> Checkpoint:
    return Checkpoint(model_config("LlamaForCausalLM", LAYERS), core.llama(core.stored_layers()))


def window(core: Core) -> Checkpoint:
    config = model_config(
        "MinistralForCausalLM",
        LAYERS,
        model_type="ministral",
        layer_types=_alternating("sliding_attention"),
        sliding_window=at.WINDOW,
    )
    return Checkpoint(config, dense(core).weights)


def moe(core: Core) -> Checkpoint:
    draw, layers = Draw("moe"), core.stored_layers()
    for index in ODD_LAYERS:
        layer = layers[index] = _without("mlp.", layers[index])
        layer["mlp.gate.weight"] = draw.matrix(at.EXPERTS, WIDTH, 1, reads=at.FREE)
        for expert in range(at.EXPERTS):
            mlp = stored_mlp(random_mlp(draw, at.EXPERT_MLP, 0.33), layer["post_attention_layernorm.weight"])
            layer |= prefixed(f"mlp.experts.{expert}", mlp)
    layers[INDEXER_LAYER]["self_attn.indexer.weight"] = draw.matrix(at.INDEX_DIM, WIDTH, 1, reads=at.FREE)
    config = model_config(
        "SpecparityMoeForCausalLM",
        LAYERS,
        model_type="specparity_moe",
        moe_layers=list(ODD_LAYERS),
        num_experts=at.EXPERTS,
        num_experts_per_tok=at.EXPERTS_PER_TOKEN,
        moe_intermediate_size=at.EXPERT_MLP,
        indexer_layers=[INDEXER_LAYER],
        index_topk=at.INDEX_TOPK,
        index_dim=at.INDEX_DIM,
    )
    return Checkpoint(config, core.llama(layers))


def hybrid(core: Core) -> Checkpoint:
    draw, layers = Draw("hybrid"), core.stored_layers()
    for index, mixer in zip(ODD_LAYERS, (_remembering(draw), _handing_over(core, draw)), strict=True):
        mixer["in_proj.weight"] /= layers[index]["input_layernorm.weight"]
        layers[index] = _without("self_attn.", layers[index]) | prefixed("linear_attn", mixer)
    config = model_config(
        "SpecparityHybridForCausalLM",
        LAYERS,
        model_type="specparity_hybrid",
        layer_types=_alternating("linear_attention"),
        linear_num_heads=at.LINEAR_HEADS,
        linear_head_dim=at.LINEAR_DIM,
        linear_conv_kernel_dim=at.CONV_KERNEL,
    )
    return Checkpoint(config, core.llama(layers))


def _alternating(kind: str) -> list[str]:
    return [kind if index in ODD_LAYERS else "full_attention" for index in range(LAYERS)]


def _without(prefix: str, layer: Weights) -> Weights:
    return {name: tensor for name, tensor in layer.items() if not name.startswith(prefix)}


def _remembering(draw: Draw) -> Weights:
    """A random gated delta layer whose first head forgets slowly."""
    in_proj = draw.matrix(3 * LINEAR_WIDTH + 2 * at.LINEAR_HEADS, WIDTH, 1, reads=at.FREE)
    in_proj[3 * LINEAR_WIDTH, at.CONSTANT] = 1.2
    return {
        "in_proj.weight": in_proj,
        "conv.weight": draw.matrix(3 * LINEAR_WIDTH, at.CONV_KERNEL, 1),
        "out_proj.weight": draw.matrix(WIDTH, LINEAR_WIDTH, 0.9, writes=at.FREE),
    }


def _handing_over(core: Core, draw: Draw) -> Weights:
    """A gated delta layer that stands in for the previous-token head.

    With q equal to k and beta near 1 the layer returns about v, which the convolution takes from the previous token.
    """
    mixer = _remembering(draw)
    in_proj, conv, out_proj = mixer["in_proj.weight"], mixer["conv.weight"], mixer["out_proj.weight"]
    query, key = slice(0, LINEAR_WIDTH), slice(LINEAR_WIDTH, 2 * LINEAR_WIDTH)
    in_proj[key], conv[key] = in_proj[query], conv[query]
    in_proj[-at.LINEAR_HEADS :] *= 0.5
    in_proj[-at.LINEAR_HEADS :, at.CONSTANT] = 1.7 * LAST_LAYER_RMS / at.CONSTANT_VALUE
    size, small = at.OWN.stop - at.OWN.start, 0.15  # silu(x) is about x / 2 for small x
    value = slice(key.stop, key.stop + size)
    in_proj[value] = torch.eye(WIDTH)[at.OWN]
    conv[value] *= 0.1 * small
    conv[value, -2] = small
    out_proj *= 0.4
    out_proj[:, :size] = core.handover[:, at.OWN] * 2.2 / small
    return mixer
