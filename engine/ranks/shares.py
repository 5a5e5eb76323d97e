"""One rank's share of a checkpoint, which looks like a smaller checkpoint."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.config import ModelConfig
from specparity.engine.ranks.layout import split_sizes

_PROJECTION = re.compile(r"\.(q|k|v|o|gate|up|down)_proj\.(weight|bias|lora_A|lora_B)")
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class Share(Checkpoint):
    """`cut` gives the part of a tensor that the rank keeps, if any."""

    def __init__(self, whole: Checkpoint, sizes: dict[str, int], cut: Callable[[str, Tensor], Tensor | None]) -> None:
        self.folder, self.config, self._converted = whole.folder, whole.config | sizes, {}
        self.whole, self.cut = whole, cut

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        parts = {name: self.cut(name, tensor) for name, tensor in self.whole.tensors.items()}
        return {name: part for name, part in parts.items() if part is not None}


def shard_of(name: str, tensor: Tensor, shard: int, shards: int, kv_heads: int) -> Tensor:
    """The projections into a block are cut by output, and the one out of it by input, so that the results add up."""
    if not (match := _PROJECTION.search(name)):
        return tensor
    projection, kind = match.groups()
    if projection in ("o", "down"):
        if kind == "bias":
            return torch.zeros_like(tensor) if shard else tensor
        return tensor if kind == "lora_B" else tensor.tensor_split(shards, -1)[shard]
    parts = min(shards, kv_heads) if projection in ("k", "v") else shards
    return tensor if kind == "lora_A" else tensor.tensor_split(parts)[shard * parts // shards]


@lru_cache
def model_share(model: Checkpoint, shard: int, shards: int) -> Checkpoint:
    config = ModelConfig.of(model)
    sizes = {name: max(1, size // shards) for name, size in split_sizes(model).items()} | {"head_dim": config.head_dim}
    return Share(model, sizes, lambda name, tensor: shard_of(name, tensor, shard, shards, config.kv_heads))


def adapter_share(adapter: Checkpoint, target: ModelConfig, shard: int, shards: int, layers: range) -> Checkpoint:
    elsewhere = set(range(len(target.layer_types))).difference(layers)

    def cut(name: str, tensor: Tensor) -> Tensor | None:
        if (layer := _LAYER.search(name)) and int(layer[1]) in elsewhere:
            return None
        return shard_of(name, tensor, shard, shards, target.kv_heads)

    return Share(adapter, {}, cut)
