"""A cache-free pass over [batch, length] tokens, to measure the models without the engine or the oracle."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.golden.recipe.layers import frequencies
from specparity.golden.recipe.layout import HEAD_DIM, Weights


@dataclass(frozen=True)
class Pass:
    states: list[Tensor]  # the input of each layer, then the output of the last
    hidden: Tensor  # after the final norm
    logits: Tensor


def within(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(f"{prefix}."): w for name, w in weights.items() if name.startswith(f"{prefix}.")}


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return x @ weights[f"{name}.weight"].T


def norm(x: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], at.EPS)


def causal(length: int) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool).tril()


def attention(x: Tensor, layer: Weights, visible: Tensor, interleaved: bool = False) -> Tensor:
    q, k, v = (linear(x, layer, f"self_attn.{n}_proj").view(*x.shape[:2], -1, HEAD_DIM).transpose(1, 2) for n in "qkv")
    q, k = _rotary(q, interleaved), _rotary(k, interleaved)
    if "self_attn.indexer.weight" in layer:
        scores = linear(x, layer, "self_attn.indexer") @ k[:, 0, :, -at.INDEX_DIM :].mT
        chosen = scores.masked_fill(~visible, -torch.inf).topk(min(at.INDEX_TOPK, x.shape[1])).indices
        visible = (torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & visible)[:, None]
    out = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return linear(out.transpose(1, 2).flatten(2), layer, "self_attn.o_proj")


def add_mlp(x: Tensor, layer: Weights) -> Tensor:
    normed = norm(x, layer, "post_attention_layernorm")
    if "mlp.gate.weight" not in layer:
        return x + _swiglu(normed, within(layer, "mlp"))
    logits = linear(normed, layer, "mlp.gate")
    best = logits.topk(at.EXPERTS_PER_TOKEN)
    shares = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
    experts = torch.stack([_swiglu(normed, within(layer, f"mlp.experts.{e}")) for e in range(at.EXPERTS)], dim=-1)
    return x + (experts * shares[..., None, :]).sum(-1)


def run(model: Checkpoint, tokens: Tensor) -> Pass:
    weights, length = model.weights, tokens.shape[1]
    states = [weights["model.embed_tokens.weight"][tokens]]
    for index, kind in enumerate(model.config.get("layer_types", [None] * model.config["num_hidden_layers"])):
        layer, visible = within(weights, f"model.layers.{index}"), causal(length)
        normed = norm(states[-1], layer, "input_layernorm")
        if kind == "sliding_attention":
            visible = visible.triu(1 - model.config["sliding_window"])
        mixed = _gated_delta(normed, layer) if kind == "linear_attention" else attention(normed, layer, visible)
        states.append(add_mlp(states[-1] + mixed, layer))
    hidden = norm(states[-1], weights, "model.norm")
    return Pass(states, hidden, linear(hidden, weights, "lm_head"))


def generate(model: Checkpoint, tokens: Tensor, count: int) -> Tensor:
    """The prompts and `count` greedy tokens each. EOS does not stop them."""
    for _ in range(count):
        tokens = torch.cat([tokens, run(model, tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens


def merged(model: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    weights, factors = dict(model.weights), within(adapter.weights, "base_model.model")
    scale = adapter.config["lora_alpha"] / adapter.config["r"]
    for module in {name.split(".lora_")[0] for name in factors}:
        update = factors[f"{module}.lora_B.weight"] @ factors[f"{module}.lora_A.weight"]
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + scale * update
    return Checkpoint(model.config, weights)


def _rotary(x: Tensor, interleaved: bool) -> Tensor:
    angles = torch.arange(x.shape[-2])[:, None] * frequencies()
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def _swiglu(x: Tensor, mlp: Weights) -> Tensor:
    return linear(functional.silu(linear(x, mlp, "gate_proj")) * linear(x, mlp, "up_proj"), mlp, "down_proj")


def _gated_delta(x: Tensor, layer: Weights) -> Tensor:
    heads, dim = at.LINEAR_HEADS, at.LINEAR_DIM
    qkv, a, b = torch.split(linear(x, layer, "linear_attn.in_proj"), [3 * heads * dim, heads, heads], dim=-1)
    windows = functional.pad(qkv, (0, 0, at.CONV_KERNEL - 1, 0)).unfold(1, at.CONV_KERNEL, 1)
    mixed = functional.silu((windows * layer["linear_attn.conv.weight"]).sum(-1))
    q, k, v = mixed.view(*x.shape[:2], 3, heads, dim).unbind(2)
    q, k = (functional.rms_norm(part, (dim,), eps=at.EPS) / dim**0.5 for part in (q, k))
    decay, beta = (a + 2).sigmoid()[..., None, None], b.sigmoid()[..., None, None]
    state, outputs = torch.zeros(len(x), heads, dim, dim), []
    for t in range(x.shape[1]):
        state, key = state * decay[:, t], k[:, t, :, :, None]
        state = state + beta[:, t] * (v[:, t, :, :, None] - state @ key) @ key.mT
        outputs.append((state @ q[:, t, :, :, None]).flatten(1))
    return linear(torch.stack(outputs, dim=1), layer, "linear_attn.out_proj")
