"""A folder in the Hugging Face or PEFT layout, with errors that name what is wrong with it."""

import hashlib
import json
import pickle
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.model.layouts import flattened, renamed
from specparity.engine.runtime import Runtime

_REQUIRED = object()


class Checkpoint:
    """Converted weights are kept, so that engines built from one `Checkpoint` share them."""

    def __init__(self, folder: Path, config_name: str = "config.json") -> None:
        self.folder = folder
        self.config = flattened(self._read_json(config_name))
        if self.config.get("speculators_model_type") == "dflash":
            # speculators names the layers whose inputs the head reads, and DFlash's authors those whose outputs.
            self.config["target_layer_ids"] = [number - 1 for number in self.numbers("aux_hidden_state_layer_ids")]
        self._converted: dict[tuple[Any, ...], Tensor] = {}

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.folder / name}: {error}") from error
        insist(isinstance(content, dict), f"{self.folder / name} does not hold a JSON object")
        return dict(content)

    @cached_property
    def _files(self) -> list[Path]:
        files = sorted(self.folder.glob("*.safetensors")) or sorted(self.folder.glob("pytorch_model*.bin"))
        insist(files, f"{self.folder} holds no .safetensors file and no pytorch_model.bin")
        return files

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return renamed({name: tensor for file in self._files for name, tensor in _load(file).items()})

    @cached_property
    def digest(self) -> bytes:
        """What the folder holds, whatever it is called."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for file in self._files:
            digest.update(file.read_bytes())
        return digest.digest()

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        file = self.folder / "tokenizer.json"
        try:
            return Tokenizer.from_file(str(file)) if file.exists() else None
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{file} is damaged: {error}") from error

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        name = "generation_config.json"
        generation = self._read_json(name) if (self.folder / name).exists() else {}
        ids = generation.get("eos_token_id", self.setting("eos_token_id", []))
        return frozenset(ids if isinstance(ids, list) else [ids])

    def setting(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.config.get(name)
        insist(value is not None or default is not _REQUIRED, f"the config in {self.folder} lacks {name}")
        return default if value is None else value

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        value = self.setting(name, default)
        insist(type(value) is int and value > 0, f"{name}={value!r} in {self.folder} is not a positive whole number")
        return int(value)

    def numbers(self, name: str, default: Any = _REQUIRED) -> tuple[int, ...]:
        values = self.setting(name, default)
        fits = isinstance(values, list | tuple) and all(type(value) is int for value in values)
        insist(fits, f"{name}={values!r} in {self.folder} is not a list of whole numbers")
        return tuple(values)

    def token(self, name: str, vocab_size: int) -> int:
        value = self.setting(name)
        insist(value in range(vocab_size), f"{name}={value!r} in {self.folder} is outside the vocabulary")
        return int(value)

    def refuse(self, *flags: str) -> None:
        for flag in flags:
            insist(not self.config.get(flag), f"{self.folder} sets {flag}, which the reference engine does not support")

    def stored(self, name: str, *shape: int) -> Tensor:
        insist(name in self.tensors, f"{self.folder} lacks the tensor {name}")
        tensor = self.tensors[name]
        insist(tensor.shape == shape, f"{name} in {self.folder} has shape {list(tensor.shape)}, not {list(shape)}")
        insist(tensor.isfinite().all(), f"{name} in {self.folder} holds NaN or infinity")
        return tensor

    def weight(self, runtime: Runtime, name: str, *shape: int) -> Tensor:
        return self.joined(runtime, {name: shape})

    def joined(self, runtime: Runtime, shapes: dict[str, tuple[int, ...]], dim: int = 0) -> Tensor:
        key = (runtime.device, runtime.dtype, dim, *shapes.items())
        if key not in self._converted:
            parts = [self.stored(name, *shape) for name, shape in shapes.items()]
            self._converted[key] = torch.cat(parts, dim).to(runtime.device, runtime.dtype)
        return self._converted[key]


def _load(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(f"{file} is damaged or holds more than weights, and its code is never run") from error
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise InputError(f"{file} is damaged: {' '.join(str(error).split())}") from error
    named = isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())
    insist(named, f"{file} does not hold tensors by name")
    return {str(name): tensor.detach() for name, tensor in tensors.items()}
