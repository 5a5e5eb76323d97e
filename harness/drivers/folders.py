"""Where a run's target and drafter lie on disk, and edited copies of checkpoints."""

import json
import shutil
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from specparity.engine.settings import DRAFT_CONFIG_KEYS, DRAFTER_TRAITS, OWN_DRAFTER, Settings
from specparity.harness.core.checkpoints import FAMILY_TARGET, MODELS, locate

Tensors = dict[str, Tensor]


def edited_copy(parent: Path, name: str | Path, tensors: Callable[[Tensors], Tensors] = dict, **config: Any) -> Path:
    """A copy of a checkpoint, with the weights that `tensors` returns. A `config` entry of None is taken out."""
    source = MODELS / name
    folder = Path(shutil.copytree(source, mkdtemp(prefix=f"{source.name}-", dir=parent), dirs_exist_ok=True))
    (weights,) = folder.glob("*.safetensors")
    changed = tensors(load_file(source / weights.name))
    save_file({key: tensor.contiguous().clone() for key, tensor in changed.items()}, weights)
    file = folder / ("adapter_config.json" if weights.name.startswith("adapter") else "config.json")
    entries: Mapping[str, Any] = json.loads(file.read_bytes()) | config
    file.write_text(json.dumps({key: value for key, value in entries.items() if value is not None}), "utf-8")
    return folder


class ModelFolders:
    """Finds a run's checkpoints. `model` and `draft` replace the bundled ones that the settings name."""

    def __init__(self, model: Path | None = None, draft: Path | None = None) -> None:
        self.model, self.draft = model, draft

    def of_target(self, settings: Settings) -> Path:
        return self.model or locate(settings.target)

    def of_drafter(self, settings: Settings) -> Path | None:
        if settings.drafter is None or not DRAFTER_TRAITS[settings.drafter].checkpoint:
            return None
        own = settings.drafter == OWN_DRAFTER
        folder = self.of_target(settings) if own else self.draft or locate(str(settings.drafter))
        return self._with_config(folder, settings.draft_config) if settings.draft_config else folder

    @cached_property
    def _with_config(self) -> Callable[[Path, tuple[tuple[str, float], ...]], Path]:
        """Copies of drafters with other entries in their config.json. They last as long as this object."""
        scratch = TemporaryDirectory(prefix="specparity-drafts-")
        return cache(
            lambda folder, entries: edited_copy(
                Path(scratch.name), folder, **{name: DRAFT_CONFIG_KEYS[name](value) for name, value in entries}
            )
        )


class FamilyFolders(ModelFolders):
    """The models that `specparity models --family` wrote."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / FAMILY_TARGET)
        self._folder = folder

    def of_drafter(self, settings: Settings) -> Path | None:
        own = self._folder / str(settings.drafter)
        return own if own.is_dir() else self.model if settings.drafter == "mtp" else None
