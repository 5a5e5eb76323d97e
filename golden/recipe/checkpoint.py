"""A model folder, in memory and on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.layout import Weights

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    weights: Weights

    def save(self, folder: Path) -> None:
        """Weights are rounded to bfloat16, so that every dtype holds the same model."""
        prefix = "adapter_" if "peft_type" in self.config else ""
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / f"{prefix}config.json", self.config)
        rounded = {
            name: (w.bfloat16() if w.is_floating_point() else w).contiguous() for name, w in self.weights.items()
        }
        save_file(rounded, folder / f"{prefix}model.safetensors", metadata={"format": "pt"})

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        prefix = "adapter_" if (folder / "adapter_config.json").exists() else ""
        config = json.loads((folder / f"{prefix}config.json").read_text(encoding="utf-8"))
        weights = load_file(folder / f"{prefix}model.safetensors")
        return cls(config, {name: w.float() if w.is_floating_point() else w for name, w in weights.items()})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def model_config(architecture: str, layers: int, **overrides: object) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "model_type": "llama",
        "specparity_format": FORMAT_VERSION,
        "vocab_size": at.VOCAB,
        "hidden_size": at.WIDTH,
        "intermediate_size": at.MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": at.HEADS,
        "num_key_value_heads": at.KV_HEADS,
        "head_dim": at.HEAD_DIM,
        "hidden_act": "silu",
        "rms_norm_eps": at.EPS,
        "rope_theta": at.ROPE_THETA,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "pad_token_id": at.PAD,
        "bos_token_id": at.MASK,
        "eos_token_id": at.EOS,
        "torch_dtype": "bfloat16",
    } | overrides
