"""Uniform draws that depend on seed, position and purpose alone, so that no batch mate or preemption moves them.

A path holds one node at each position, so the nodes of one depth can share their draws.
"""

import math

import torch
from torch import Tensor

from specparity.engine.ranking import take
from specparity.engine.runtime import Runtime
from specparity.engine.sequence import Sequence

PURPOSES = 2


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    """The finalizer of SplitMix64, in signed arithmetic that wraps."""
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - (1 << 64))
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - (1 << 64))
    return x ^ _shift(x, 31)


def keyed_draws(seeds: Tensor, positions: Tensor) -> Tensor:
    """[B] and [B, N] to [B, N, 2] in [0, 1)."""
    counters = positions[..., None] * PURPOSES + torch.arange(1, PURPOSES + 1, device=seeds.device)
    bits = _mix(_mix(seeds)[:, None, None] + counters * (0x9E3779B97F4A7C15 - (1 << 64)))
    return _shift(bits, 11).double() / (1 << 53)


def draws(runtime: Runtime, sequences: list[Sequence], positions: Tensor) -> Tensor:
    """[B, N, 2]: for the token at each position, a draw to accept a draft and one to sample."""
    keyed = keyed_draws(runtime.upload([sequence.seed for sequence in sequences]), positions)
    scripts = [sequence.request.sampling.draws for sequence in sequences]
    if not (longest := max(map(len, scripts))):
        return keyed
    padded = [script + ((math.nan,) * PURPOSES,) * (longest + 1 - len(script)) for script in scripts]
    starts = runtime.upload([len(sequence.request.prompt) for sequence in sequences])
    scripted = take(runtime.upload(padded, torch.float64), (positions - starts[:, None]).clamp(0, longest))
    return keyed.where(scripted.isnan(), scripted)
