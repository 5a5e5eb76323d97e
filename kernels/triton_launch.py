"""Hopper can start a kernel while the one before it still runs, which hides the launch of a short one."""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def early_start(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that begins with `await_turn(early)`."""
    return dict.fromkeys(("early", "launch_pdl"), is_hopper(device))


@triton.jit
def await_turn(early: tl.constexpr) -> None:
    """Waits until the kernel before has ended, and lets the next one start. No load or store may come before it."""
    if early:
        gdc_wait()
        gdc_launch_dependents()
