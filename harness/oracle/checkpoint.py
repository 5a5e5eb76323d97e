"""Reading a checkpoint: its config.json with the types checked, and its tensors, each loaded when first used."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specparity.engine.errors import InputError, insist

Shapes = dict[str, tuple[int, ...]]

FILES = ("model.safetensors", "pytorch_model.bin")
MAX_BYTES = 1 << 26
MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class CheckpointConfig:
    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "CheckpointConfig":
        insist(path.is_file(), f"{path.parent} has no {path.name}")
        insist(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES >> 20} MB")
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from error
        insist(isinstance(values, dict), f"{path} does not hold a JSON object")
        return cls(path, values)

    def get(self, name: str, default: Any = None) -> Any:
        """A null counts as absent."""
        value = self.values.get(name)
        return default if value is None else value

    def check(self, condition: object, name: str, problem: str) -> None:
        if not condition:
            found = f"{name}={json.dumps(self.values[name])[:80]}" if name in self.values else f"the missing {name}"
            raise InputError(f"{self.path}: {found} {problem}")

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(name, default)
        fits = type(value) is int and least <= value <= most
        self.check(fits, name, f"must be a whole number from {least} to {most}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        self.check(type(value) in (int, float) and 0 < value < math.inf, name, "must be a positive number")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self.get(name, False)
        self.check(type(value) is bool, name, "must be true or false")
        return bool(value)

    def indices(self, name: str, below: int) -> tuple[int, ...]:
        """Reads a list of indices, which may be given as a single number or left out."""
        value = self.get(name, [])
        values = value if isinstance(value, list) else [value]
        fits = all(type(index) is int and 0 <= index < below for index in values)
        self.check(fits, name, f"must hold whole numbers from 0 to {below - 1}")
        return tuple(values)

    def section(self, name: str) -> "CheckpointConfig":
        values = self.get(name, {})
        self.check(isinstance(values, dict), name, "must be a JSON object")
        return CheckpointConfig(self.path, values)

    def only(self, name: str, *supported: object) -> None:
        """Refuse a setting that is present with any other value."""
        hint = f"; supported: {', '.join(map(json.dumps, supported))}" if supported else ""
        self.check(self.get(name) in (None, *supported), name, f"is not supported{hint}")


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


class Weights:
    def __init__(
        self, folder: Path, dtype: torch.dtype, device: str, rename: Callable[[str], str], files: Sequence[str] = FILES
    ) -> None:
        self.folder, self.dtype, self.device = folder, dtype, device
        self.stored = {
            rename(tensor.name): tensor
            for path in _shards(folder, files)
            for tensor in _open(path)
            if not tensor.name.endswith("rotary_emb.inv_freq")
        }
        self._loaded: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._loaded:
            tensor = self.stored[name].load().to(self.device)
            if tensor.is_floating_point():
                tensor = tensor.to(self.dtype)
                insist(tensor.sum().isfinite(), f"{self.folder}: {self.stored[name].name} holds NaN or infinity")
            self._loaded[name] = tensor
        return self._loaded[name]

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.stored else None

    def unload(self, prefix: str) -> None:
        self._loaded = {name: tensor for name, tensor in self._loaded.items() if not name.startswith(prefix)}

    def size(self, prefix: str = "") -> int:
        """The bytes that the tensors whose names start so take once loaded."""
        shapes = (tensor.shape for name, tensor in self.stored.items() if name.startswith(prefix))
        return sum(map(math.prod, shapes)) * self.dtype.itemsize

    def expect(self, what: str, required: Shapes, optional: Shapes) -> None:
        """Refuses missing, misshapen and unknown tensors. An unknown one means maths that the oracle does not do."""
        for name in required:
            insist(name in self, f"{self.folder} is not {what}: it has no tensor {name}")
        for name, tensor in self.stored.items():
            shape = required.get(name, optional.get(name))
            insist(shape is not None, f"{self.folder} is not {what}: its tensor {tensor.name} is not supported")
            problem = f"{tensor.name} has shape {tensor.shape}, and {shape} is needed"
            insist(shape == tensor.shape, f"{self.folder} is not {what}: {problem}")


def _shards(folder: Path, files: Sequence[str]) -> list[Path]:
    for name in files:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(map(str, CheckpointConfig.read(index).section("weight_map").values.values())))
            for shard in shards:
                insist(Path(shard).name == shard and (folder / shard).is_file(), f"{folder} has no shard {shard!r}")
            return [folder / shard for shard in shards]
    raise InputError(f"{folder} has no {' or '.join(files)}")


def _open(path: Path) -> Iterable[Stored]:
    try:
        return list(_safetensors(path) if path.suffix == ".safetensors" else _pickled(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than weights, and its code is never run") from error
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"{path} is damaged or incomplete: {cause}") from error


def _safetensors(path: Path) -> Iterator[Stored]:
    def load(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 - the handle is no mapping
            yield Stored(name, tuple(file.get_slice(name).get_shape()), partial(load, name))


def _pickled(path: Path) -> Iterator[Stored]:
    insist(zipfile.is_zipfile(path), f"{path} is damaged, incomplete, or older than the format of PyTorch 1.6")
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    named = isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())
    insist(named, f"{path} does not hold tensors by name")
    return (Stored(str(name), tuple(tensor.shape), tensor.detach) for name, tensor in tensors.items())
