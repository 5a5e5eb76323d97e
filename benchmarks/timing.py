"""Device time of a call, and of the physical limits that it is held against."""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

COLD_BYTES = 256 << 20
"""Inputs rotate through at least this much memory, several times the L2 cache."""


@dataclass(frozen=True)
class Row:
    """Times are in microseconds."""

    work: str
    ours: float
    peer_name: str
    peer: float
    limit: float
    note: str = ""


def copies_for(size: int) -> int:
    return -(-COLD_BYTES // size)


def device_time(call: Callable[[int], object], copies: int = 1) -> float:
    """The median over replays of a graph that holds `call(copy)` for each copy of the inputs in turn."""
    calls = copies * -(-8 // copies)
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index % copies)
    marks = [torch.Event("cuda", enable_timing=True) for _ in range(12)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.Event.elapsed_time, marks, marks[1:])) * 1000 / calls


@triton.jit
def _read(words: tl.tensor, out: tl.tensor, size: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(words + at, at < size, 0)))


def read_time(data: Tensor) -> float:
    """Reading one of the copies in `data` [copies, ...] once, from end to end."""
    words, block = data.flatten(1).view(torch.int32), 4096
    size = words.shape[1]
    out = words.new_empty(triton.cdiv(size, block))
    return device_time(lambda copy: _read[(len(out),)](words[copy], out, size, block), len(data))


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
