"""Rotary position tables."""

import math

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.runtime import Runtime


def frequencies(checkpoint: Checkpoint, head_dim: int) -> Tensor:
    rope = checkpoint.setting("rope_parameters", None) or checkpoint.setting("rope_scaling", {})
    theta = rope.get("rope_theta", checkpoint.setting("rope_theta", 10000.0))
    plain: Tensor = theta ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    insist(kind in ("default", "llama3"), f"{checkpoint.folder} has rope_type={kind}, which is not supported")
    if kind == "default":
        return plain
    missing = {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"} - rope.keys()
    insist(not missing, f"the rotary scaling in {checkpoint.folder} lacks {', '.join(sorted(missing))}")
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return torch.lerp(plain / rope["factor"], plain, kept)


class Rotary:
    """Covers every position that the engine can reach, whatever limit the checkpoint was trained to."""

    def __init__(self, checkpoint: Checkpoint, runtime: Runtime, head_dim: int, positions: int) -> None:
        angles = torch.arange(positions)[:, None] * frequencies(checkpoint, head_dim)
        cos, sin = angles.cos(), angles.sin()
        self.cos = runtime.send(torch.cat([cos, cos], 1).to(runtime.wide))
        self.sin = runtime.send(torch.cat([-sin, sin], 1).to(runtime.wide))

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos.index_select(0, positions), self.sin.index_select(0, positions)


def is_interleaved(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.setting("rope_interleave", False))


def split_halves(heads: Tensor) -> Tensor:
    """Reorders interleaved pairs as evens, then odds. Done to queries and keys alike, it changes no score."""
    return torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
