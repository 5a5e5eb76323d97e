"""Attention at an 8B Llama's shape. We read scattered pages of one token; torch reads contiguous KV."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Row, copies_for, device_time, random, read_time
from specparity.kernels.interface import Layout
from specparity.kernels.triton_backend import TRITON

HEADS, KV_HEADS, DIM = 32, 8, 128
NODES = 16


@dataclass(frozen=True)
class Problem:
    q: Tensor
    caches: Tensor
    """[copies, 2, slots, kv_heads, D]"""
    layout: Layout
    mask: Tensor | None
    """[rows of a request, L]"""

    def attend(self, copy: int) -> Tensor:
        out = torch.empty_like(self.q)
        TRITON.attention(self.q, self.caches[copy, 0], self.caches[copy, 1], self.layout, out)
        return out


def _problem(batch: int, prefix: int, tails: list[list[int]]) -> Problem:
    rows, length = max(len(tails), 1), prefix + len(tails)
    tail = mask = None
    if tails:
        width = max(map(len, tails))
        tail = torch.tensor([path + [-1] * (width - len(path)) for path in tails] * batch, device="cuda")
        mask = (torch.arange(length, device="cuda") < prefix).repeat(rows, 1)
        for row, path in enumerate(tails):
            mask[row, path] = True
    slots = torch.randperm(batch * length, device="cuda").view(batch, length)
    qo_indptr = torch.arange(batch + 1, device="cuda") * rows
    layout = Layout(slots, qo_indptr, rows, slots.new_full((batch * rows,), prefix), tail)
    caches = random(copies_for(4 * slots.numel() * KV_HEADS * DIM), 2, slots.numel(), KV_HEADS, DIM)
    return Problem(random(batch * rows, HEADS, DIM), caches, layout, mask)


def tree_verify(batch: int, prefix: int) -> Problem:
    """A binary tree, level by level."""
    tails = [[prefix]]
    for node in range(1, NODES):
        tails.append([*tails[(node - 1) // 2], prefix + node])
    return _problem(batch, prefix, tails)


def decode(batch: int, context: int) -> Problem:
    return _problem(batch, context, [])


def _fastest_sdpa(problem: Problem) -> tuple[float, str]:
    """Over torch's fused kernels, with grouped heads folded into the query length and without."""
    batch, group = len(problem.layout.slots), HEADS // KV_HEADS
    caches = problem.caches[:, :, problem.layout.slots].transpose(-2, -3).contiguous()
    plain, ours = (x.view(batch, -1, HEADS, DIM).transpose(1, 2) for x in (problem.q, problem.attend(0)))
    folded = plain.reshape(batch, KV_HEADS, -1, DIM)
    bias = None if problem.mask is None else torch.where(problem.mask, 0, -torch.inf).to(plain.dtype)

    def time(q: Tensor, mask: Tensor | None) -> float:
        def call(copy: int) -> Tensor:
            return F.scaled_dot_product_attention(q, caches[copy, 0], caches[copy, 1], mask, enable_gqa=q is plain)

        torch.testing.assert_close(call(0).reshape(ours.shape), ours, rtol=0.02, atol=0.002)
        return device_time(call, len(caches))

    times = []
    forms = {"folded": (folded, None if bias is None else bias.repeat(group, 1)), "grouped": (plain, bias)}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        for form, arguments in forms.items():
            # A kernel that does not take these arguments warns and raises.
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                times.append((time(*arguments), f"SDPA, {backend.name.split('_')[0].lower()}, {form}"))
    return min(times)


def _measure(work: str, problem: Problem) -> Row:
    peer, peer_name = _fastest_sdpa(problem)
    return Row(work, device_time(problem.attend, len(problem.caches)), peer_name, peer, read_time(problem.caches))


def rows() -> Iterator[Row]:
    for batch, prefix in ((32, 2045), (1, 8189)):
        yield _measure(f"Tree verify, batch {batch}, prefix {prefix}", tree_verify(batch, prefix))
    for batch in (1, 2, 4, 8, 16, 32, 64):
        yield _measure(f"Decode, batch {batch}, context 2048", decode(batch, 2048))
