"""The sizes of a Llama-family model."""

from dataclasses import dataclass

from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint

MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "specparity_moe", "specparity_hybrid")
LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")


@dataclass(frozen=True)
class ModelConfig:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    layer_types: tuple[str, ...]
    window: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelConfig":
        activation = checkpoint.setting("hidden_act", "silu")
        insist(activation == "silu", f"{checkpoint.folder} has hidden_act={activation}; only silu is supported")
        checkpoint.refuse("quantization_config")
        hidden, heads = checkpoint.size("hidden_size"), checkpoint.size("num_attention_heads")
        family, window = checkpoint.setting("model_type", None), checkpoint.setting("sliding_window", None)
        slides = family in ("mistral", "ministral") or checkpoint.setting("use_sliding_window", False)
        layers = checkpoint.size("num_hidden_layers")
        first_sliding = checkpoint.setting("max_window_layers", 0) if window and slides else layers
        implied = ["sliding_attention" if n >= first_sliding else "full_attention" for n in range(layers)]
        layer_types = tuple(checkpoint.setting("layer_types", implied))
        insist(
            len(layer_types) == layers and set(layer_types) <= set(LAYER_TYPES),
            f"layer_types in {checkpoint.folder} is not {layers} of {', '.join(LAYER_TYPES)}",
        )
        return cls(
            hidden=hidden,
            intermediate=checkpoint.size("intermediate_size"),
            heads=heads,
            kv_heads=checkpoint.size("num_key_value_heads", heads),
            head_dim=checkpoint.size("head_dim", 128 if family == "qwen3" else hidden // heads),
            eps=float(checkpoint.setting("rms_norm_eps", 1e-6)),
            layer_types=layer_types,
            window=window,
        )

    @property
    def windows(self) -> list[int | None]:
        """By layer."""
        return [self.window if kind == "sliding_attention" else None for kind in self.layer_types]

    @property
    def kv_layers(self) -> int:
        return sum(kind != "linear_attention" for kind in self.layer_types)
