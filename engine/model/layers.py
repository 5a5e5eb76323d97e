"""The parts of a decoder layer."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.config import ModelConfig
from specparity.engine.model.rotary import is_interleaved, split_halves
from specparity.engine.model.storage import KVCache
from specparity.engine.rows import Rows
from specparity.engine.runtime import Runtime
from specparity.kernels.interface import Layout


@dataclass
class Pass:
    """What the layers of one forward pass share, and the per-token outputs that they add on the side."""

    rows: Rows
    cache: KVCache
    angles: tuple[Tensor, Tensor]
    adapters: Tensor | None = None
    """[T, slots, 1]: whether a row uses a LoRA slot. None skips LoRA."""
    initial_states: Tensor | None = None
    """[B, recurrent layers, width]"""
    routing: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    _layouts: dict[int, Layout] = field(default_factory=dict)

    def layout(self, window: int | None) -> Layout:
        if window is None:
            return self.rows.layout
        return self._layouts.setdefault(window, replace(self.rows.layout, window=window))


class Block(Protocol):
    def __call__(self, x: Tensor, current: Pass) -> Tensor: ...


class Linear:
    """Projections of one input, joined into one product. `parts` maps each module's name to its width."""

    def __init__(self, loader: "Loader", parts: dict[str, int], inputs: int) -> None:
        checkpoint, runtime = loader.checkpoint, loader.runtime
        self.kernels, self.parts, self.product = runtime.kernels, parts, runtime.kernels.linear
        self.weight = checkpoint.joined(runtime, {f"{name}.weight": (size, inputs) for name, size in parts.items()})
        biases: dict[str, tuple[int, ...]] = {f"{name}.bias": (size,) for name, size in parts.items()}
        self.bias = checkpoint.joined(runtime, biases) if biases.keys() & checkpoint.tensors.keys() else None
        self.lora: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        y = self.product(x, self.weight)
        if self.bias is not None:
            y = y + self.bias
        if adapters is None or self.lora is None:
            return y
        down, up = self.lora
        own = self.kernels.linear(x, down).unflatten(1, (adapters.shape[1], -1)).where(adapters, 0.0)
        return y + self.kernels.linear(own.flatten(1), up)


class Norm:
    def __init__(self, loader: "Loader", name: str, size: int) -> None:
        self.kernels, self.eps = loader.runtime.kernels, loader.config.eps
        self.weight = loader.weight(f"{name}.weight", size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Loader:
    """Builds parts from one checkpoint, and remembers the projections that an adapter may target."""

    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self.checkpoint, self.runtime, self.config = checkpoint, runtime, ModelConfig.of(checkpoint)
        self.adaptable: list[Linear] = []

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.checkpoint.tensors

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.weight(self.runtime, name, *shape)

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self, name, size or self.config.hidden)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return Linear(self, {name: outputs}, inputs)

    def head(self, name: str, vocab_size: int) -> Linear:
        """The projection to logits."""
        head = self.linear(name, vocab_size, self.config.hidden)
        head.product = lambda x, weight: self.runtime.ranks.rounded(self.runtime.kernels.linear(x, weight))
        return head

    def projection(self, prefix: str, inputs: int, **parts: int) -> Linear:
        self.adaptable.append(Linear(self, {f"{prefix}.{name}": size for name, size in parts.items()}, inputs))
        return self.adaptable[-1]


class Attention:
    """`index` is the layer's place in the KV cache."""

    def __init__(
        self, loader: Loader, prefix: str, index: int, window: int | None = None, inputs: int | None = None
    ) -> None:
        config = self.config = loader.config
        self.runtime, self.index, self.window = loader.runtime, index, window
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv = loader.projection(prefix, inputs or config.hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        self.out = loader.projection(prefix, queries, o_proj=config.hidden)
        norms = (f"{prefix}.q_norm", f"{prefix}.k_norm")
        self.norms = [loader.norm(name, config.head_dim) for name in norms] if loader.has(norms[0]) else []
        self.interleaved = is_interleaved(loader.checkpoint)

    def store(self, x: Tensor, current: Pass) -> Tensor:
        """Caches the keys and values of x [T, hidden], and returns its queries [T, heads, head_dim]."""
        heads, kv_heads, dim = self.config.heads, self.config.kv_heads, self.config.head_dim
        turned, values = self.qkv(x, current.adapters).view(len(x), -1, dim).tensor_split([heads + kv_heads], 1)
        for norm, part in zip(self.norms, (slice(heads), slice(heads, None)), strict=False):
            turned[:, part] = norm(turned[:, part].reshape(-1, dim)).view(len(x), -1, dim)
        if self.interleaved:
            turned = split_halves(turned)
        queries, keys = self.runtime.kernels.rotary(turned, *current.angles).tensor_split([heads], 1)
        current.cache.write(self.index, current.rows.write_slots, keys, values)
        return queries

    def visible(self, x: Tensor, current: Pass) -> Layout:
        return current.layout(self.window)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        queries = self.store(x, current)
        mixed = queries.new_empty(queries.shape)
        self.runtime.poison(mixed)
        self.runtime.kernels.attention(queries, *current.cache.layers[self.index], self.visible(x, current), mixed)
        return self.runtime.ranks.sum("attention", self.out(mixed.flatten(1), current.adapters))


class MLP:
    def __init__(self, loader: Loader, prefix: str) -> None:
        hidden, inner = loader.config.hidden, loader.config.intermediate
        self.kernels, self.ranks = loader.runtime.kernels, loader.runtime.ranks
        self.gate_up = loader.projection(prefix, hidden, gate_proj=inner, up_proj=inner)
        self.down = loader.projection(prefix, inner, down_proj=hidden)
        self.down.product = self.ranks.pooled(self.down.product)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        inner = self.kernels.swiglu(self.gate_up(x, current.adapters))
        return self.ranks.sum("an MLP", self.down(inner, current.adapters))


class Layer:
    """A residual layer. Its caller normalizes the input, because the drafters each do that in their own way."""

    def __init__(self, loader: Loader, prefix: str, mixer: Block, mlp: Block | None = None) -> None:
        self.mixer, self.mlp = mixer, mlp or MLP(loader, f"{prefix}.mlp")
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm")

    def __call__(self, normed: Tensor, residual: Tensor, current: Pass) -> Tensor:
        x = residual + self.mixer(normed, current)
        return x + self.mlp(self.mlp_norm(x), current)
