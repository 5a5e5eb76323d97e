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


@triton.jit
def prefetch(pointers: tl.tensor, wanted: tl.tensor) -> None:
    """Starts bringing these addresses into L2. It reads no value, so it may come before `await_turn`."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [pointers, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1)
