"""Decoder layers in plain form: matrices named q, k, v, o, gate, up and down that expect norm weights of 1."""

import torch
from torch import Tensor

from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layout import (
    CONSTANT,
    FREE,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    MLP,
    ROPE_THETA,
    WIDTH,
    Weights,
    head,
)

QUERY_WIDTH, KV_WIDTH = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
SHARP = 3**0.5  # gain of q and k: scores have a deviation of 3, so a head reads a few positions
POSITION_PAIRS = 16


def frequencies() -> Tensor:
    return torch.pow(ROPE_THETA, -torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)


def random_mlp(draw: Draw, size: int, gain: float) -> Weights:
    return {
        "gate": draw.matrix(size, WIDTH, 1, reads=FREE),
        "up": draw.matrix(size, WIDTH, 1, reads=FREE),
        "down": draw.matrix(WIDTH, size, gain, writes=FREE),
    }


def random_layer(draw: Draw, o_gain: float, down_gain: float) -> Weights:
    return {
        "q": draw.matrix(QUERY_WIDTH, WIDTH, SHARP, reads=FREE),
        "k": draw.matrix(KV_WIDTH, WIDTH, SHARP, reads=FREE),
        "v": draw.matrix(KV_WIDTH, WIDTH, 1, reads=FREE),
        "o": draw.matrix(WIDTH, QUERY_WIDTH, o_gain, writes=FREE),
    } | random_mlp(draw, MLP, down_gain)


def look_back(layer: Weights, query_head: int, distance: int, constant: float) -> None:
    """Make a head attend `distance` positions back, given the size of the constant channel after the input norm."""
    # Fast frequencies weigh most, so that a neighbour cannot win by having a smaller RMS.
    amplitude = 0.8 ** (torch.arange(POSITION_PAIRS) / 2) / constant
    angle = frequencies()[:POSITION_PAIRS] * distance
    first, second = slice(0, POSITION_PAIRS), slice(HEAD_DIM // 2, HEAD_DIM // 2 + POSITION_PAIRS)
    query, key = layer["q"][head(query_head)], layer["k"][head(query_head * KV_HEADS // HEADS)]
    query[:] = key[first] = key[second] = 0
    key[first, CONSTANT] = 4 * amplitude
    query[first, CONSTANT] = 9 * amplitude * angle.cos()
    query[second, CONSTANT] = -9 * amplitude * angle.sin()


def copy(layer: Weights) -> Weights:
    return {name: matrix.clone() for name, matrix in layer.items()}


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def stored_attention(layer: Weights, norm: Tensor) -> Weights:
    reading = {f"self_attn.{name}_proj.weight": layer[name] / norm for name in "qkv"}
    return reading | {"self_attn.o_proj.weight": layer["o"]}


def stored_mlp(layer: Weights, norm: Tensor) -> Weights:
    reading = {f"{name}_proj.weight": layer[name] / norm for name in ("gate", "up")}
    return reading | {"down_proj.weight": layer["down"]}


def stored(layer: Weights, draw: Draw) -> Weights:
    """The layer under Hugging Face names, with random norm weights that its matrices undo."""
    before, after = draw.norm_weight(layer["q"].shape[1]), draw.norm_weight(WIDTH)
    norms = {"input_layernorm.weight": before, "post_attention_layernorm.weight": after}
    return norms | stored_attention(layer, before) | prefixed("mlp", stored_mlp(layer, after))
