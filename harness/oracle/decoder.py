"""The maths of a decoder layer, for targets and drafters alike. A state is [rows, width]."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.harness.oracle.architecture import LINEAR, PROJECTIONS, SLIDING, Architecture
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes, Weights
from specparity.harness.oracle.routing import Router

ROWS_AT_ONCE = 512
"""Attention goes over this many rows at a time, so that its memory grows linearly with the context."""


@dataclass(frozen=True)
class Lora:
    """A LoRA adapter in PEFT's layout."""

    weights: Weights
    scale: float

    @classmethod
    def read(cls, folder: Path, base: Weights) -> "Lora":
        config = CheckpointConfig.read(folder / "adapter_config.json")
        config.only("peft_type", "LORA")
        config.only("use_dora", False)
        for name in ("rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens"):
            config.check(not config.get(name), name, "is not supported")
        rank = config.size("r")
        prefix, files = "base_model.model.model.", ("adapter_model.safetensors", "adapter_model.bin")
        weights = Weights(folder, base.dtype, base.device, lambda name: name.removeprefix(prefix), files)
        insist(weights.stored, f"{folder} holds no LoRA tensors")
        shapes: Shapes = {}
        for name in {name.partition(".lora_")[0] for name in weights.stored}:
            if name.endswith(PROJECTIONS) and f"{name}.weight" in base:
                rows, columns = base.stored[f"{name}.weight"].shape
                shapes |= {f"{name}.lora_A.weight": (rank, columns), f"{name}.lora_B.weight": (rows, rank)}
        weights.expect("a LoRA adapter of this target", shapes, {})
        return cls(weights, config.number("lora_alpha") / (math.sqrt(rank) if config.flag("use_rslora") else rank))

    def added(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """The result `y` of projection `name` on `x`, plus the adapter's update."""
        if f"{name}.lora_A.weight" not in self.weights:
            return y
        down, up = self.weights[f"{name}.lora_A.weight"], self.weights[f"{name}.lora_B.weight"]
        return y.addmm(x @ down.T, up.T, alpha=self.scale)


@dataclass(frozen=True)
class Context:
    """What a forward pass attends to: a slot for each token so far, of which the last are the pass's own rows."""

    positions: Tensor
    """[slots]"""
    visible: Tensor | None
    """[rows, slots]: what each row may attend to. None in a causal pass, whose whole mask would be quadratic."""
    cos: Tensor
    sin: Tensor
    cache: dict[int, tuple[Tensor, Tensor]]
    """By layer: keys and values [slots, kv_heads, head_dim], or a convolution's last inputs and a recurrent state."""
    router: Router

    def mask(self, rows: slice = slice(None)) -> Tensor:
        return self.positions <= self.positions[rows, None] if self.visible is None else self.visible[rows]

    def everything(self, rows: int, slots: int) -> Tensor:
        return self.positions.new_ones(rows, slots, dtype=torch.bool)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for pair in self.cache.values() for tensor in pair)


@dataclass(frozen=True)
class Decoder:
    arch: Architecture
    weights: Weights
    lora: Lora | None = None

    def ids(self, values: Tokens | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.weights.device)

    def begin(self, length: int, forced: tuple[Tokens, ...] = ()) -> Context:
        """A causal pass over a sequence's first positions."""
        positions = torch.arange(length, device=self.weights.device)
        return self._context(positions, None, {}, forced)

    def extend(self, context: Context, positions: Tensor, mask: Tensor) -> Context:
        """A pass over more rows, at `positions`, after those of `context`, which is left unchanged."""
        return self._context(torch.cat((context.positions, positions)), mask, dict(context.cache), ())

    def _context(
        self,
        positions: Tensor,
        mask: Tensor | None,
        cache: dict[int, tuple[Tensor, Tensor]],
        forced: tuple[Tokens, ...],
    ) -> Context:
        frequencies = torch.tensor(self.arch.frequencies, dtype=torch.float64, device=positions.device)
        rows = len(positions if mask is None else mask)
        angles = positions[len(positions) - rows :, None, None] * frequencies
        cos, sin = angles.cos().to(self.weights.dtype), angles.sin().to(self.weights.dtype)
        return Context(positions, mask, cos, sin, cache, Router(rows, self.arch.routing_width, forced, cos))

    def kv(self, context: Context) -> Tensor:
        """[attention layers, 2, slots, kv_heads, head_dim]"""
        layers = [index for index, kind in enumerate(self.arch.layer_types) if kind != LINEAR]
        return torch.stack([torch.stack(context.cache[index]) for index in layers])

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights["embed_tokens.weight"][tokens]

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, self.weights["lm_head.weight" if "lm_head.weight" in self.weights else "embed_tokens.weight"])

    def project(self, name: str, x: Tensor) -> Tensor:
        y = linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        return self.lora.added(name, x, y) if self.lora else y

    def norm(self, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.arch.eps)

    def run(self, x: Tensor, context: Context) -> Tensor:
        """Every layer, and the final norm."""
        for index in range(self.arch.depth):
            x = self.layer(index, x, context)
        return self.norm("norm", x)

    def layer(self, index: int, x: Tensor, context: Context) -> Tensor:
        mix = self.gated_delta if self.arch.layer_types[index] == LINEAR else self.attention
        normed = self.norm(f"layers.{index}.input_layernorm", x)
        return self.feed_forward(index, x + mix(index, normed, context), context)

    def attention(self, index: int, x: Tensor, context: Context) -> Tensor:
        name = f"layers.{index}.self_attn"
        queries = self._rotated(name, "q", x, context)
        keys, values = self.write_kv(index, x, context)
        indexed, own = index in self.arch.indexer.layers, context.positions[len(keys) - len(x) :, None]
        size, mixed = max(len(x) if indexed else ROWS_AT_ONCE, 1), torch.empty_like(queries)
        for rows in (slice(start, start + size) for start in range(0, len(x), size)):
            mask = context.mask(rows)
            if self.arch.layer_types[index] == SLIDING:
                mask = mask & (own[rows] - context.positions < self.arch.window)
            if indexed:
                scores = self.project(f"{name}.indexer", x) @ keys[:, 0, -self.arch.indexer.dim :].T
                mask = context.router.choose(scores.masked_fill(~mask, -math.inf), self.arch.indexer.topk)
            seen = slice(rows.stop if context.visible is None else None)
            q, k, v = (heads.transpose(0, 1)[None] for heads in (queries[rows], keys[seen], values[seen]))
            mixed[rows] = scaled_dot_product_attention(q, k, v, mask[:, seen], enable_gqa=True)[0].transpose(0, 1)
        return self.project(f"{name}.o_proj", mixed.flatten(1))

    def write_kv(self, index: int, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Add the keys and values of `x` to the context, and return those of every slot."""
        name = f"layers.{index}.self_attn"
        keys = self._rotated(name, "k", x, context)
        values = self.project(f"{name}.v_proj", x).view(keys.shape)
        if earlier := context.cache.get(index):
            keys, values = torch.cat((earlier[0], keys)), torch.cat((earlier[1], values))
        context.cache[index] = keys, values
        return keys, values

    def _rotated(self, name: str, role: str, x: Tensor, context: Context) -> Tensor:
        """Queries or keys after RoPE. Interleaved channels come out as evens, then odds, which changes no score."""
        heads = torch.unflatten(self.project(f"{name}.{role}_proj", x), 1, (-1, self.arch.head_dim))
        if f"{name}.{role}_norm.weight" in self.weights:
            heads = self.norm(f"{name}.{role}_norm", heads)
        a, b = (heads[..., 0::2], heads[..., 1::2]) if self.arch.interleaved else heads.chunk(2, -1)
        return torch.cat((a * context.cos - b * context.sin, b * context.cos + a * context.sin), -1)

    def gated_delta(self, index: int, x: Tensor, context: Context) -> Tensor:
        """A linear-attention layer. It is recurrent, so the rows must be consecutive tokens and not a tree."""
        name, size = f"layers.{index}.linear_attn", self.arch.recurrence
        inner = 3 * size.heads * size.dim
        qkv, a, b = torch.split(self.project(f"{name}.in_proj", x), [inner, size.heads, size.heads], 1)
        start = x.new_zeros(size.kernel - 1, inner), x.new_zeros(size.heads, size.dim, size.dim)
        earlier, state = context.cache.get(index, start)
        inputs, taps = torch.cat((earlier, qkv)), self.weights[f"{name}.conv.weight"]
        convolved = torch.stack([inputs[tap : tap + len(x)] * taps[:, tap] for tap in range(size.kernel)]).sum(0)
        q, k, v = silu(convolved).view(len(x), 3, size.heads, size.dim).unbind(1)
        q, k = (rms_norm(heads, (size.dim,), eps=self.arch.eps) / math.sqrt(size.dim) for heads in (q, k))
        decays, betas = (a + 2).sigmoid()[..., None, None], b.sigmoid()[..., None, None]
        outputs = torch.empty_like(v)[..., None]
        rows = zip(q[..., None], k[..., None], v[..., None], decays, betas, outputs, strict=True)
        for query, key, value, decay, beta, output in rows:
            state = state * decay
            state = state + beta * (value - state.bmm(key)) * key.mT
            output.copy_(state.bmm(query))
        context.cache[index] = inputs[len(x) :], state
        return self.project(f"{name}.out_proj", outputs.flatten(1))

    def feed_forward(self, index: int, x: Tensor, context: Context) -> Tensor:
        """The second half of a layer, with its residual."""
        name, experts = f"layers.{index}.mlp", self.arch.experts
        normed = self.norm(f"layers.{index}.post_attention_layernorm", x)
        if index not in experts.layers:
            return x + self._mlp(name, normed)
        scores = self.project(f"{name}.gate", normed)
        shares = scores.masked_fill(~context.router.choose(scores, experts.per_token), -math.inf).softmax(1)
        for expert in range(experts.count):
            x = x + shares[:, expert, None] * self._mlp(f"{name}.experts.{expert}", normed)
        return x

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        gate, up = self.project(f"{name}.gate_proj", x), self.project(f"{name}.up_proj", x)
        return self.project(f"{name}.down_proj", silu(gate) * up)
