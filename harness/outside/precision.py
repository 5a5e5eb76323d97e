"""The least noise to allow for in each precision, whatever the controls show. docs/engines.md has the measurements."""

import re
from dataclasses import dataclass

from specparity.engine.errors import InputError


@dataclass(frozen=True)
class Floor:
    error: float
    """Of one margin or logprob."""
    scale: float
    """Of the Laplace noise on a margin."""


FLOORS = {
    "float64": Floor(0.001, 0.0001),
    "float32": Floor(0.05, 0.004),
    "float16": Floor(0.2, 0.02),
    "bfloat16": Floor(1.0, 0.15),
    "8bit": Floor(1.0, 0.2),
    "4bit": Floor(1.5, 0.3),
}
ASSUMED = "bfloat16"
"""For a server that does not say: what most of them run."""

_SPELLINGS = {
    "float64": r"float64|fp?64|double",
    "float32": r"float32|fp?32|float",
    "float16": r"float16|fp?16|half",
    "bfloat16": r"bfloat16|bf16",
    "8bit": r"8-?bit|(int|fp|q|w)8\w*",
    "4bit": r"[2-6]-?bit|(int|fp|nvfp|mxfp|nf|i?q|w)[2-6]\w*|awq|gptq",
}


def floor_between_kernels(precision: str) -> Floor:
    """For two releases, whose kernels may differ in a way that no control on one of them shows.

    A float32 model may keep its KV and its attention's sums in float16, and a rare position magnifies that rounding.
    """
    floor = FLOORS[precision]
    return Floor(FLOORS["float16"].error, floor.scale) if precision == "float32" else floor


def precision_named(name: str) -> str:
    for precision, spellings in _SPELLINGS.items():
        if re.fullmatch(spellings, name.strip().lower()):
            return precision
    raise InputError(f"precision {name!r} is not one of {', '.join(FLOORS)}, nor a name such as bf16, fp8 or Q4_K_M")
