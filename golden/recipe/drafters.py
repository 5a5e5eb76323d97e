"""The six drafters. Each is the target's layer 0, plus a way to learn what the previous position hands over."""

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import FINAL_RMS, LAST_LAYER_RMS, Core
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layers import (
    KV_WIDTH,
    copy,
    frequencies,
    look_back,
    prefixed,
    random_layer,
    stored,
)
from specparity.golden.recipe.layout import HEAD_DIM, HEADS, KV_HEADS, WIDTH, Weights, head

DRAFT_VOCAB = 224
LEAK = 0.1  # how strongly keys and values read the hidden state, so that a wrong one shows in the draft KV
BLUR = 0.02
PREVIOUS_RMS = 1.24  # of an embedding with PREVIOUS filled in


def eagle(core: Core) -> Checkpoint:
    draw = Draw("eagle")
    layer = _leaking(core, draw)
    # With no final norm, the stream is kept in the scale of the target's normed state throughout.
    scale = core.norm / FINAL_RMS
    for name in ("q", "k", "v"):
        layer[name] /= scale
    for name in ("gate", "up"):
        layer[name] /= core.norm
    for name in ("o", "down"):
        layer[name] *= scale[:, None]
    weights = stored(layer, draw)
    norm = weights.pop("input_layernorm.weight")
    for name in "qkv":
        weights[f"self_attn.{name}_proj.weight"] *= norm
    fc = {"fc.weight": scale[:, None] * _join(core, draw), "fc.bias": torch.zeros(WIDTH)}
    return Checkpoint(model_config("LlamaForCausalLMEagle", 1), fc | prefixed("layers.0", weights))


def mtp(core: Core) -> Checkpoint:
    draw = Draw("mtp")
    layer = _leaking(core, draw)
    for name in "qkv":
        layer[name] *= PREVIOUS_RMS
    for name in "qk":
        layer[name] = layer[name].view(-1, 2, HEAD_DIM // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)
    enorm, hnorm = draw.norm_weight(WIDTH), draw.norm_weight(WIDTH)
    weights = {
        "enorm.weight": enorm,
        "hnorm.weight": hnorm,
        "eh_proj.weight": _join(core, draw) / torch.cat([enorm, hnorm]),
        "norm.weight": core.norm,
    }
    config = model_config("SpecparityMtp", 1, rope_interleave=True)
    return Checkpoint(config, weights | prefixed("layers.0", stored(layer, draw)))


def eagle3(core: Core) -> Checkpoint:
    """The residual is the previous position's state, so head 0 writes the difference to the new one."""
    draw = Draw("eagle3")
    layer, identity = copy(core.layers[0]), torch.eye(WIDTH)
    feature = {name: torch.zeros_like(layer[name]) for name in "qkv"}
    feature["k"] = draw.matrix(KV_WIDTH, WIDTH, LEAK, reads=at.FREE)
    feature["v"] = draw.matrix(KV_WIDTH, WIDTH, LEAK / 2, reads=at.FREE)
    feature["v"][head(0)] = (core.handover - LAST_LAYER_RMS * identity)[at.STATE]
    layer["v"][head(0)] = core.own[at.STATE]
    layer["o"][:, head(0)], layer["o"][:, head(1)] = identity[:, at.STATE], 0
    layer = _blurred(layer, draw)
    for name in "qkv":
        layer[name] = torch.cat([layer[name], feature[name]], dim=1)
    weights = stored(layer, draw)
    norms = weights["input_layernorm.weight"]
    weights |= {"input_layernorm.weight": norms[:WIDTH].clone(), "hidden_norm.weight": norms[WIDTH:].clone()}
    kept = _draft_vocabulary(draw)
    outer = {
        "fc.weight": _blend(identity, 3, draw),
        "norm.weight": core.norm,
        "lm_head.weight": (core.head / core.norm)[kept],
        "d2t": kept - torch.arange(DRAFT_VOCAB),
        "t2d": torch.isin(torch.arange(at.VOCAB), kept),
    }
    config = model_config(
        "LlamaForCausalLMEagle3",
        1,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
        draft_vocab_size=DRAFT_VOCAB,
        max_position_embeddings=32,
    )
    return Checkpoint(config, outer | prefixed("midlayer", weights))


def draft_model(core: Core) -> Checkpoint:
    """The target's first and last layers."""
    draw = Draw("draft_model")
    layers = [stored(_blurred(core.layers[index], draw), draw) for index in (0, -1)]
    return Checkpoint(model_config("LlamaForCausalLM", 2), core.llama(layers))


def pard(core: Core) -> Checkpoint:
    """Head 1 guesses the handover from the previous token. That is also all that the first mask has to go on."""
    draw = Draw("pard")
    layer = copy(core.layers[0])
    look_back(layer, 1, 1, at.CONSTANT_VALUE)
    layer["o"][:, head(1)] = core.handover @ layer["o"][:, head(0)] / LAST_LAYER_RMS
    config = model_config("LlamaForCausalLM", 1, pard_token=at.MASK)
    return Checkpoint(config, core.llama([stored(_blurred(layer, draw), draw)]))


def dflash(core: Core) -> Checkpoint:
    """A mask first fetches the token before it, and then runs the target's layer 0 in that token's place."""
    draw = Draw("dflash")
    guess = core.handover @ core.own / LAST_LAYER_RMS
    context = core.handover / LAST_LAYER_RMS - guess
    context[: at.TOKEN.stop] = torch.eye(WIDTH)[: at.TOKEN.stop]
    hidden_norm = draw.norm_weight(WIDTH)
    weights = {"fc.weight": _blend(context, 2, draw), "hidden_norm.weight": hidden_norm, "norm.weight": core.norm}
    for index, layer in enumerate((_fetching(core, guess, draw), _one_position_late(core))):
        # Context slots and block rows share k and v, so both must arrive under the same norm weights.
        own = stored(_blurred(layer, draw), draw)
        for name in "qkv":
            own[f"self_attn.{name}_proj.weight"] *= own["input_layernorm.weight"] / hidden_norm
        own["input_layernorm.weight"] = hidden_norm * (1 + 0.05 * draw.normal(WIDTH))
        own["input_layernorm.weight"][at.CONSTANT] = hidden_norm[at.CONSTANT]
        weights |= prefixed(f"layers.{index}", own)
    config = model_config("SpecparityDFlash", 2, target_layer_ids=[0, 2], mask_token_id=at.MASK)
    return Checkpoint(config, weights)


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


def _blurred(layer: Weights, draw: Draw) -> Weights:
    """A little noise in every weight, so that no block of a drafter is zero or equal to the target's."""
    blurred = {name: matrix + draw.matrix(len(matrix), matrix.shape[1], BLUR) for name, matrix in layer.items()}
    for name in ("o", "down"):
        blurred[name][at.CONSTANT] = 0
    return blurred


def _leaking(core: Core, draw: Draw) -> Weights:
    layer = _blurred(core.layers[0], draw)
    layer["k"] += draw.matrix(KV_WIDTH, WIDTH, LEAK, reads=at.PREVIOUS)
    layer["v"] += draw.matrix(KV_WIDTH, WIDTH, LEAK / 2, reads=at.PREVIOUS)
    return layer


def _join(core: Core, draw: Draw) -> Tensor:
    """[WIDTH, 2 WIDTH]: an embedding and the previous final hidden state, to that embedding with PREVIOUS filled in."""
    hidden = core.handover * FINAL_RMS / LAST_LAYER_RMS / core.norm + draw.matrix(WIDTH, WIDTH, BLUR, writes=at.FREE)
    return torch.cat([torch.eye(WIDTH), hidden], dim=1)


def _blend(total: Tensor, count: int, draw: Draw) -> Tensor:
    """Blocks, one for each of several similar states, that sum to `total`: every state and their order matter."""
    rest = [draw.matrix(WIDTH, WIDTH, 0.3, writes=at.FREE) for _ in range(count - 1)]
    first = total - torch.stack(rest).sum(0)
    return torch.cat([first, *rest], dim=1)


def _draft_vocabulary(draw: Draw) -> Tensor:
    """Ascending target ids. EOS is among them, so that it can fall inside an accepted run."""
    words = draw.uniform(at.VOCAB - at.FIRST_WORD).argsort()[: DRAFT_VOCAB - 1] + at.FIRST_WORD
    return torch.cat([torch.tensor([at.EOS]), words.sort().values])
