"""Tensors inside tuples, records and dicts. torch's general pytree is slow enough to show in a step."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def map_tensors(function: Callable[[Tensor], Tensor], nest: T) -> T:
    mapped: Any = nest
    if isinstance(nest, Tensor):
        mapped = function(nest)
    elif isinstance(nest, tuple):
        mapped = tuple.__new__(type(nest), [map_tensors(function, part) for part in nest])
    elif isinstance(nest, dict):
        mapped = {name: map_tensors(function, part) for name, part in nest.items()}
    return mapped  # type: ignore[no-any-return]


def tensors_in(nest: Tensor | tuple[Any, ...]) -> list[Tensor]:
    return [nest] if isinstance(nest, Tensor) else [tensor for part in nest for tensor in tensors_in(part)]
