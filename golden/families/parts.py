"""The parts of decoder layers, under their Hugging Face names."""

import torch
from torch import Tensor

from specparity.golden.families import orbit
from specparity.golden.families.orbit import random_map, reading, writing
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layout import HEAD_DIM, HEADS, KV_HEADS, MLP, Weights

EXPERTS, EXPERT_MLP = 8, 128
SHARP = 1.6
"""The gain of queries and of keys. Scores have its square as their deviation, so a head reads a few positions."""
STATE_DIM, STATE_HEADS, CONV_KERNEL = 32, 4, 4
LATENT, ROTARY, PLAIN = 512, 64, 128
"""Latent attention keeps DeepSeek's own sizes, as the engines' kernels take no others."""


class Builder:
    """Collects one checkpoint's tensors. Norm weights are random, and the matrices after a norm undo them."""

    def __init__(self, seed: str, width: int, *, centred: bool = False) -> None:
        self.draw, self.width, self.weights = Draw(seed), width, Weights()
        self._centred = centred
        """Whether norms scale by 1 + weight, as in Qwen3.5."""

    def put(self, name: str, matrix: Tensor) -> None:
        self.weights[f"{name}.weight"] = matrix

    def norm(self, name: str, size: int | None = None, gain: float = 1.0) -> Tensor:
        scale = self.draw.norm_weight(size or self.width) * gain
        self.put_norm(name, scale)
        return scale

    def put_norm(self, name: str, scale: Tensor) -> None:
        self.put(name, scale - 1 if self._centred else scale)

    def read(self, name: str, rows: int, norm: Tensor, gain: float = 1.0) -> None:
        self.put(name, reading(self.draw, rows, self.width, gain) / norm)

    def write(self, name: str, columns: int, gain: float) -> None:
        self.put(name, writing(self.draw, self.width, columns, gain))

    def attention(self, at: str, norm: Tensor, gain: float, *, head_norms: bool = True, gated: bool = False) -> None:
        self.read(f"{at}.q_proj", HEADS * HEAD_DIM * (1 + gated), norm, 1.0 if head_norms else SHARP)
        self.read(f"{at}.k_proj", KV_HEADS * HEAD_DIM, norm, 1.0 if head_norms else SHARP)
        self.read(f"{at}.v_proj", KV_HEADS * HEAD_DIM, norm)
        self.write(f"{at}.o_proj", HEADS * HEAD_DIM, 2 * gain * (1 + gated))
        for role in "qk" if head_norms else ():
            self.norm(f"{at}.{role}_norm", HEAD_DIM, SHARP)

    def latent_attention(self, at: str, norm: Tensor, gain: float) -> None:
        self.read(f"{at}.q_a_proj", LATENT, norm)
        self.norm(f"{at}.q_a_layernorm", LATENT)
        self.put(f"{at}.q_b_proj", random_map(self.draw, HEADS * (PLAIN + ROTARY), LATENT, 2))
        self.read(f"{at}.kv_a_proj_with_mqa", LATENT + ROTARY, norm)
        self.norm(f"{at}.kv_a_layernorm", LATENT)
        self.put(f"{at}.kv_b_proj", random_map(self.draw, HEADS * 2 * PLAIN, LATENT, 1))
        self.write(f"{at}.o_proj", HEADS * PLAIN, 2 * gain)

    def delta_net(self, at: str, norm: Tensor, gain: float) -> None:
        """Its four heads forget over about 3, 10, 30 and 100 tokens."""
        values = STATE_HEADS * STATE_DIM
        for name, rows in {"qkv": 2 * values, "z": values, "b": STATE_HEADS, "a": STATE_HEADS}.items():
            self.read(f"{at}.in_proj_{name}", rows, norm)
        self.put(f"{at}.conv1d", random_map(self.draw, 2 * values, CONV_KERNEL, 1)[:, None])
        self.weights[f"{at}.A_log"] = torch.tensor([0.4, 0.12, 0.04, 0.012]).log()
        self.weights[f"{at}.dt_bias"] = 0.2 * self.draw.normal(STATE_HEADS)
        self.put(f"{at}.norm", self.draw.norm_weight(STATE_DIM))  # Never centred.
        self.write(f"{at}.out_proj", values, 1.7 * gain)

    def mlp(self, at: str, norm: Tensor, gain: float, size: int = MLP) -> None:
        self.read(f"{at}.gate_proj", size, norm)
        self.read(f"{at}.up_proj", size, norm)
        self.write(f"{at}.down_proj", size, gain)

    def router(self, at: str, norm: Tensor, layer: int) -> None:
        """Each layer deals the tokens to its experts in another way."""
        matrix = torch.zeros(EXPERTS, self.width)
        matrix[:, orbit.ROUTE] = 1.5 * torch.eye(EXPERTS)[torch.arange(EXPERTS) ^ layer]
        self.put(at, matrix / norm)

    def experts(self, at: str, norm: Tensor, gain: float, layer: int) -> None:
        self.router(f"{at}.gate", norm, layer)
        for expert in range(EXPERTS):
            self.mlp(f"{at}.experts.{expert}", norm, gain, EXPERT_MLP)

    def ends(self, embedding_scale: float = 1.0) -> Tensor:
        """A target's embedding, final norm and lm_head. Returns the norm's weight."""
        self.put("model.embed_tokens", orbit.embedding(self.width) / embedding_scale)
        final = self.norm("model.norm")
        self.put("lm_head", orbit.lm_head(self.width) / final)
        return final
