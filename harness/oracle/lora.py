"""A LoRA adapter in PEFT's layout."""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from specparity.engine.errors import insist
from specparity.harness.oracle.architecture import PROJECTIONS, Shapes
from specparity.harness.oracle.config import CheckpointConfig
from specparity.harness.oracle.weights import Weights


@dataclass(frozen=True)
class Lora:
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
        weights = Weights(
            folder,
            base.dtype,
            base.device,
            lambda name: name.removeprefix("base_model.model.model."),
            ("adapter_model.safetensors", "adapter_model.bin"),
        )
        insist(weights.stored, f"{folder} holds no LoRA tensors")
        shapes: Shapes = {}
        for name in {name.partition(".lora_")[0] for name in weights.stored}:
            if name.endswith(PROJECTIONS) and f"{name}.weight" in base:
                rows, columns = base.stored[f"{name}.weight"].shape
                shapes |= {f"{name}.lora_A.weight": (rank, columns), f"{name}.lora_B.weight": (rows, rank)}
        weights.expect("a LoRA adapter of this target", shapes, {})
        return cls(weights, config.number("lora_alpha") / (math.sqrt(rank) if config.flag("use_rslora") else rank))

    def added(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """The result `y` of projection `name` on `x`, with the adapter's share."""
        if f"{name}.lora_A.weight" not in self.weights:
            return y
        down, up = self.weights[f"{name}.lora_A.weight"], self.weights[f"{name}.lora_B.weight"]
        return y.addmm(x @ down.T, up.T, alpha=self.scale)
