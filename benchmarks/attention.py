"""Attention at an 8B Llama's shape. We and FlashInfer read scattered pages of one token; torch reads contiguous KV."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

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


def _flashinfer(problem: Problem) -> Callable[[int], Tensor]:
    """Its paged attention with a custom mask, as SGLang verifies a tree. Planning is not timed."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    batch, length = problem.layout.slots.shape
    starts, slots = torch.arange(batch + 1, device="cuda") * length, problem.layout.slots.flatten()
    tables = (problem.layout.qo_indptr, starts, slots, slots.new_ones(batch))
    mask = None if problem.mask is None else problem.mask.flatten().repeat(batch)
    wrapper = BatchPrefillWithPagedKVCacheWrapper(slots.new_zeros(256 << 20, dtype=torch.uint8), backend="fa2")
    wrapper.plan(*(x.int() for x in tables), HEADS, KV_HEADS, DIM, 1, custom_mask=mask, q_data_type=problem.q.dtype)
    return lambda copy: wrapper.run(problem.q, problem.caches[copy, :, :, None].unbind())


def _nodes_alone(problem: Problem) -> Iterator[Problem]:
    """Each node of the first request's tree, as a batch that decodes only that token."""
    assert problem.mask is not None
    for node, seen in enumerate(problem.mask):
        slots = problem.layout.slots[:1, seen].contiguous()
        layout = Layout(slots, torch.arange(2, device="cuda"), 1, slots.new_full((1,), slots.shape[1]))
        yield replace(problem, q=problem.q[node : node + 1], layout=layout, mask=None)


def _against_flashinfer(row: Row, problem: Problem) -> Row:
    def same_bits(kernel: Callable[[Problem], Callable[[int], Tensor]]) -> int:
        alone = torch.cat([kernel(one)(0) for one in _nodes_alone(problem)])
        return int((kernel(problem)(0)[:NODES] == alone).all(-1).sum())

    call = _flashinfer(problem)
    torch.testing.assert_close(call(0), problem.attend(0), rtol=0.02, atol=0.002)
    ours, theirs = same_bits(lambda one: one.attend), same_bits(_flashinfer)
    note = f"of {NODES * HEADS} rows, {ours} of ours and {theirs} of its own have the bits of the token decoded alone"
    return replace(row, peer_name="FlashInfer", peer=device_time(call, len(problem.caches)), note=note)


def _measure(work: str, problem: Problem) -> Row:
    peer, peer_name = _fastest_sdpa(problem)
    return Row(work, device_time(problem.attend, len(problem.caches)), peer_name, peer, read_time(problem.caches))


def rows() -> Iterator[Row]:
    for batch, prefix in ((32, 2045), (1, 8189)):
        problem = tree_verify(batch, prefix)
        yield (row := _measure(f"Tree verify, batch {batch}, prefix {prefix}", problem))
        if find_spec("flashinfer"):
            yield _against_flashinfer(row, problem)
    for batch in (1, 2, 4, 8, 16, 32, 64):
        yield _measure(f"Decode, batch {batch}, context 2048", decode(batch, 2048))
