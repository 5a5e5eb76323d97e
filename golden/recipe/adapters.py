"""The three LoRA adapters. They touch only layers 0 and 2, which have the same projections in every target."""

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.golden.recipe.core import Core
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layout import Weights

ADAPTED_LAYERS = (0, 2)
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


def lora_a(core: Core) -> Checkpoint:
    return _random(core, Draw("lora_a"), ATTENTION + MLP, rank=8, alpha=8, share=0.1)


def lora_b(core: Core) -> Checkpoint:
    return _random(core, Draw("lora_b"), ("q_proj", "v_proj", "o_proj", "down_proj"), rank=4, alpha=8, share=0.1)


def lora_repeat(core: Core) -> Checkpoint:
    """Favour a ring of a few tokens, each followed by one of two others. The context still picks between the two.

    Each rank turns one unit of layer 2's MLP into a detector, and has it vote for tokens.
    """
    draw, ring_size, rank = Draw("lora_repeat"), 6, 7
    ring = draw.uniform(at.VOCAB - at.FIRST_WORD).argsort()[:ring_size] + at.FIRST_WORD
    layer = core.stored_layers()[2]
    norm, plain, constant = layer["post_attention_layernorm.weight"], core.layers[2], torch.eye(at.WIDTH)[at.CONSTANT]

    # Unit i fires when the token is ring[i], and the last unit always.
    tokens = torch.zeros(ring_size, at.WIDTH)
    tokens[:, at.TOKEN] = core.embedding[ring][:, at.TOKEN]
    gate = torch.cat([0.15 * tokens - 3 * constant, 2 * constant[None]])
    up = constant.expand(rank, -1) / 10

    # The smallest change of state that raises the chosen logits and leaves the rest of the ring's alone.
    votes = torch.linalg.pinv(core.head[ring])
    successors = votes.roll(-1, 1) + 0.85 * votes.roll(-2, 1)
    down = torch.cat([14 * successors, 24 * votes.sum(1, keepdim=True)], dim=1)

    units = torch.eye(at.MLP)[:rank]
    factors = {
        "gate_proj": ((gate - plain["gate"][:rank]) / norm, units.T),
        "up_proj": ((up - plain["up"][:rank]) / norm, units.T),
        "down_proj": (units, down - plain["down"][:, :rank]),
    }
    weights: Weights = {}
    for name, (a, b) in factors.items():
        weights |= _pair(2, name, a.clone(), b.clone())
    return Checkpoint(_config(MLP, (2,), rank, rank), weights)


def _random(core: Core, draw: Draw, projections: tuple[str, ...], rank: int, alpha: int, share: float) -> Checkpoint:
    """Each update's norm is `share` of its matrix's."""
    weights: Weights = {}
    for index in ADAPTED_LAYERS:
        for name in projections:
            base = core.layers[index][name.removesuffix("_proj")]
            a = draw.matrix(rank, base.shape[1], 1)
            b = draw.matrix(len(base), rank, 1, writes=at.FREE if name in ("o_proj", "down_proj") else at.ALL)
            weights |= _pair(index, name, a, b * share * base.norm() / (alpha / rank * b @ a).norm())
    return Checkpoint(_config(projections, ADAPTED_LAYERS, rank, alpha), weights)


def _pair(index: int, name: str, a: Tensor, b: Tensor) -> Weights:
    module = f"base_model.model.model.layers.{index}.{'mlp' if name in MLP else 'self_attn'}.{name}"
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def _config(projections: tuple[str, ...], layers: tuple[int, ...], rank: int, alpha: int) -> dict[str, object]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": "dense",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "use_rslora": False,
        "inference_mode": True,
        "target_modules": list(projections),
        "layers_to_transform": list(layers),
    }
