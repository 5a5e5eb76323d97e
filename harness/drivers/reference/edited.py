"""Edited copies of the bundled checkpoints."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from specparity.harness.core.checkpoints import MODELS

Tensors = dict[str, Tensor]


def edited_copy(parent: Path, name: str | Path, tensors: Callable[[Tensors], Tensors] = dict, **config: Any) -> Path:
    """`tensors` gives the new tensors from the old. An entry of `config` that is None is taken out."""
    source = MODELS / name
    folder = Path(shutil.copytree(source, mkdtemp(prefix=f"{source.name}-", dir=parent), dirs_exist_ok=True))
    (weights,) = folder.glob("*.safetensors")
    changed = tensors(load_file(source / weights.name))
    save_file({key: tensor.contiguous().clone() for key, tensor in changed.items()}, weights)
    file = folder / ("adapter_config.json" if weights.name.startswith("adapter") else "config.json")
    entries: Mapping[str, Any] = json.loads(file.read_bytes()) | config
    file.write_text(json.dumps({key: value for key, value in entries.items() if value is not None}), "utf-8")
    return folder
