"""Where an engine computes: device, precision and kernels, and the transfers to and from the host."""

import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.nests import map_tensors
from specparity.engine.peers import Peers
from specparity.engine.settings import Settings
from specparity.kernels.interface import Backend
from specparity.kernels.torch_backend import FUSED, TORCH, wide

T = TypeVar("T")


def load_backend(settings: Settings) -> Backend:
    backend = FUSED if settings.backend == "fused" else TORCH
    if settings.backend == "triton":
        insist(settings.device == "cuda", "backend=triton needs device=cuda")
        from specparity.kernels.triton_backend import TRITON

        backend = TRITON
    if settings.attention is None:
        return backend
    try:
        return replace(backend, attention=pkgutil.resolve_name(settings.attention))
    except Exception as error:  # importing a user's module can raise anything
        raise InputError(f"attention={settings.attention!r} names no module:function that loads ({error!r})") from error


@dataclass(frozen=True)
class Runtime:
    kernels: Backend
    device: torch.device
    dtype: torch.dtype
    strict: bool
    ranks: Peers = field(default_factory=Peers)

    @classmethod
    def of(cls, settings: Settings) -> "Runtime":
        insist(settings.device == "cpu" or torch.cuda.is_available(), "device=cuda, but torch sees no GPU")
        dtype = getattr(torch, settings.dtype)
        return cls(load_backend(settings), torch.device(settings.device), dtype, settings.strict)

    @property
    def wide(self) -> torch.dtype:
        return wide(self.dtype)

    def unwritten(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Memory that must be written before it is read: NaN, or else values that look like earlier contents."""
        if self.strict:
            return torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)
        pattern, count = self.arange(1021).square().sin().to(dtype or self.dtype), math.prod(shape)
        return pattern.repeat(count // len(pattern) + 1)[:count].view(shape)

    def poison(self, tensor: Tensor, index: Any = ...) -> None:
        if self.strict and tensor.is_floating_point():
            tensor[index] = tensor.new_full((), torch.nan)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def arange(self, end: int) -> Tensor:
        return torch.arange(end, device=self.device)

    def upload(self, values: Sequence[Any] | NDArray[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return self.send(torch.tensor(values, dtype=dtype))

    def send(self, host: Tensor) -> Tensor:
        """To the device, without waiting for it. On a GPU that processes share, each wait costs a time slice."""
        return host if self.device.type == "cpu" else host.pin_memory().to(self.device, non_blocking=True)

    def upload_together(self, *arrays: NDArray[np.int64]) -> list[Tensor]:
        parts = self.upload(np.concatenate(arrays, axis=None)).split([array.size for array in arrays])
        return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


class Download(Generic[T]):
    """Tensors on their way to the host. Later steps may overwrite the originals at once."""

    def __init__(self, runtime: Runtime, tensors: T) -> None:
        self._copies: T = map_tensors(self._start, tensors)
        self._arrived = torch.cuda.current_stream().record_event() if runtime.device.type == "cuda" else None

    @staticmethod
    def _start(tensor: Tensor) -> Tensor:
        dtype = wide(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", dtype, non_blocking=True, copy=True)

    def wait(self) -> T:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
