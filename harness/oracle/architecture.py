"""What a config.json says about a decoder, and the tensors that follow from it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes

MODEL_TYPES = ("llama", "qwen2", "qwen3", "mistral", "ministral", "specparity_moe", "specparity_hybrid")
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
PROJECTIONS = (*QKV, "self_attn.o_proj", *MLP)
MAX_LAYERS, MAX_HEAD_DIM, MAX_EXPERTS = 1024, 4096, 1024
DEEPEST_HEAD = 8
_SCALINGS = ("default", "linear", "llama3")


@dataclass(frozen=True)
class ExpertSizes:
    layers: tuple[int, ...] = ()
    count: int = 0
    per_token: int = 0
    width: int = 0


@dataclass(frozen=True)
class IndexerSizes:
    layers: tuple[int, ...] = ()
    topk: int = 0
    dim: int = 0


@dataclass(frozen=True)
class RecurrenceSizes:
    heads: int = 0
    dim: int = 0
    kernel: int = 0


@dataclass(frozen=True)
class Architecture:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocab_size: int
    eps: float
    frequencies: tuple[float, ...]
    interleaved: bool
    layer_types: tuple[str, ...]
    window: int
    biased: tuple[str, ...] = ()
    head_norms: bool = False
    experts: ExpertSizes = ExpertSizes()
    indexer: IndexerSizes = IndexerSizes()
    recurrence: RecurrenceSizes = RecurrenceSizes()

    @property
    def depth(self) -> int:
        return len(self.layer_types)

    @property
    def routing_width(self) -> int:
        return len(self.experts.layers) * self.experts.per_token + len(self.indexer.layers) * self.indexer.topk

    def shapes(self, attention_reads: int = 1) -> Shapes:
        """The shape of every layer's tensors. Attention's input is `attention_reads` hidden states side by side."""
        shapes: Shapes = {}
        for index, kind in enumerate(self.layer_types):
            layer = self._linear_shapes() if kind == LINEAR else self._attention_shapes(index, attention_reads)
            layer |= self._mlp_shapes(index)
            layer |= {"input_layernorm": (self.width,), "post_attention_layernorm": (self.width,)}
            shapes |= {f"layers.{index}.{name}.weight": shape for name, shape in layer.items()}
            shapes |= {f"layers.{index}.{name}.bias": layer[name][:1] for name in self.biased if name in layer}
        return shapes

    def _attention_shapes(self, index: int, reads: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: Shapes = {"self_attn.o_proj": (self.width, queries)}
        shapes |= {name: (rows, reads * self.width) for name, rows in zip(QKV, (queries, keys, keys), strict=True)}
        if self.head_norms:
            shapes |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        if index in self.indexer.layers:
            shapes["self_attn.indexer"] = (self.indexer.dim, self.width)
        return shapes

    def _linear_shapes(self) -> Shapes:
        inner = self.recurrence.heads * self.recurrence.dim
        return {
            "linear_attn.in_proj": (3 * inner + 2 * self.recurrence.heads, self.width),
            "linear_attn.conv": (3 * inner, self.recurrence.kernel),
            "linear_attn.out_proj": (self.width, inner),
        }

    def _mlp_shapes(self, index: int) -> Shapes:
        shapes: Shapes = {}
        names, inner = ["mlp"], self.mlp_width
        if index in self.experts.layers:
            shapes["mlp.gate"] = (self.experts.count, self.width)
            names, inner = [f"mlp.experts.{expert}" for expert in range(self.experts.count)], self.experts.width
        for name in names:
            shapes[f"{name}.gate_proj"] = shapes[f"{name}.up_proj"] = (inner, self.width)
            shapes[f"{name}.down_proj"] = (self.width, inner)
        return shapes


def read_decoder(config: CheckpointConfig) -> Architecture:
    """Reads the settings that whole models and draft heads have in common."""
    config.only("quantization_config")
    config.only("hidden_act", "silu")
    config.only("partial_rotary_factor", 1)
    config.only("logit_scale", 1)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    config.check(heads % kv_heads == 0, "num_key_value_heads", f"does not divide {heads} attention heads")
    usual = 128 if config.get("model_type") == "qwen3" else width // heads
    head_dim = config.size("head_dim", usual, most=MAX_HEAD_DIM)
    config.check(head_dim % 2 == 0, "head_dim", "must be even")
    layer_types = _layer_types(config)
    return Architecture(
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=config.size("intermediate_size"),
        vocab_size=config.size("vocab_size"),
        eps=config.number("rms_norm_eps", 1e-6),
        frequencies=_frequencies(config, head_dim),
        interleaved=config.flag("rope_interleave"),
        layer_types=layer_types,
        window=config.size("sliding_window", 4096) if SLIDING in layer_types else 0,
    )


def read_model(config: CheckpointConfig) -> Architecture:
    config.check(config.get("model_type"), "model_type", "must name the architecture")
    config.only("model_type", *MODEL_TYPES)
    family = config.get("model_type")
    biased = QKV if family == "qwen2" else (*QKV, "self_attn.o_proj") if config.flag("attention_bias") else ()
    model = replace(
        read_decoder(config), biased=biased + (MLP if config.flag("mlp_bias") else ()), head_norms=family == "qwen3"
    )
    if family == "specparity_moe":
        count = config.size("num_experts", most=MAX_EXPERTS)
        experts = ExpertSizes(
            config.indices("moe_layers", model.depth),
            count,
            config.size("num_experts_per_tok", most=count),
            config.size("moe_intermediate_size"),
        )
        indexer = IndexerSizes(
            config.indices("indexer_layers", model.depth),
            config.size("index_topk"),
            config.size("index_dim", most=model.head_dim),
        )
        return replace(model, experts=experts, indexer=indexer)
    if family == "specparity_hybrid":
        sizes = map(config.size, ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"))
        return replace(model, recurrence=RecurrenceSizes(*sizes))
    return model


def _layer_types(config: CheckpointConfig) -> tuple[str, ...]:
    depth, family = config.size("num_hidden_layers", most=MAX_LAYERS), config.get("model_type")
    first_sliding = depth
    if family in ("mistral", "ministral") and config.values.get("sliding_window", 4096) is not None:
        first_sliding = 0
    elif config.flag("use_sliding_window"):
        first_sliding = config.size("max_window_layers", 28, least=0)
    types = config.get("layer_types", [FULL if index < first_sliding else SLIDING for index in range(depth)])
    known = (FULL, SLIDING, LINEAR) if family == "specparity_hybrid" else (FULL, SLIDING)
    fits = isinstance(types, list) and len(types) == depth and all(kind in known for kind in types)
    config.check(fits, "layer_types", f"must give one of {', '.join(known)} for each of {depth} layers")
    return tuple(types)


def _rope(config: CheckpointConfig) -> CheckpointConfig:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _frequencies(config: CheckpointConfig, head_dim: int) -> tuple[float, ...]:
    rope = _rope(config)
    key = "rope_type" if rope.get("rope_type") else "type"
    rope.only(key, *_SCALINGS)
    rope.only("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    plain = [theta ** (-channel / head_dim) for channel in range(0, head_dim, 2)]
    if rope.get(key, "default") == "default":
        return tuple(plain)
    # Scaling slows a frequency by `factor`. Llama 3 spares those that turn often within the original context.
    spared = [0.0] * len(plain)
    if rope.get(key) == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        rope.check(high > low, "high_freq_factor", "must be above low_freq_factor")
        turns = [rope.size("original_max_position_embeddings") * frequency / math.tau for frequency in plain]
        spared = [min(max((count - low) / (high - low), 0), 1) for count in turns]
    factor = rope.number("factor")
    return tuple(frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, spared, strict=True))


def own_code_reads(config: CheckpointConfig) -> bool:
    """Whether a model has only maths that `Decoder` does. Any other is left to transformers."""
    rope = _rope(config)
    return str(config.get("model_type")).startswith("specparity") or (
        config.get("model_type") in (None, *MODEL_TYPES)
        and not config.get("quantization_config")
        and config.get("hidden_act", "silu") == "silu"
        and rope.get("rope_type", rope.get("type", "default")) in _SCALINGS
        and all(one.get("partial_rotary_factor", 1) == 1 for one in (config, rope))
    )


def is_head(config: CheckpointConfig) -> bool:
    """Whether it may be a draft head, which can give any type."""
    shallow = config.get("num_hidden_layers") in range(1, DEEPEST_HEAD + 1) and not config.get("quantization_config")
    return shallow or bool(config.get("transformer_layer_config") or config.get("backbone_hidden_size"))


def refuse_unreadable(path: Path) -> None:
    """Refuses a model that the reference engine cannot run from its config.json, and so before any download."""
    if not path.is_file():
        return
    config = CheckpointConfig.read(path)
    config.only("quantization_config")
    if not is_head(config):
        read_model(config)
