"""Kernels that work along one row.

Triton compiles a variant for each alignment that it meets, and variants may sum in different orders. So no argument
of these kernels is specialized, and the block of a sum depends on the row's length alone.
"""

# Triton ships no types.
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from specparity.kernels.triton_launch import await_turn, early_start

_ELEMENTS = 1024
"""The block of the kernels that take no sum."""


@triton.jit(do_not_specialize=["x", "weight", "out", "stride", "dim"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    dim: tl.tensor,
    eps: tl.tensor,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    await_turn(early)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    exact = tl.load(x + row * stride + columns, columns < dim, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < dim)
    tl.store(out + row * dim + columns, exact * tl.rsqrt(tl.sum(exact * exact) / dim + eps) * gain, columns < dim)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, dim = x.shape
    out = x.new_empty(rows, dim)
    block = max(1024, triton.next_power_of_2(dim))
    _rms_norm[(rows,)](
        x, weight, out, x.stride(0), dim, eps, block, num_warps=8, enable_fp_fusion=False, **early_start(x.device)
    )
    return out


@triton.jit(
    do_not_specialize=["x", "cos", "sin", "out", "row_stride", "head_stride", "cos_stride", "sin_stride", "size", "dim"]
)
def _rotary(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_stride: tl.tensor,
    size: tl.tensor,
    dim: tl.tensor,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    await_turn(early)
    row, cells = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, columns = cells < size, cells % dim
    head = x + row * row_stride + (cells // dim).to(tl.int64) * head_stride
    straight = tl.load(head + columns, inside) * tl.load(cos + row * cos_stride + columns)
    rolled = tl.load(head + (columns + dim // 2) % dim, inside) * tl.load(sin + row * sin_stride + columns)
    tl.store(out + row * size + cells, straight + rolled, inside)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rows, heads, dim = x.shape
    out = x.new_empty(rows, heads, dim)
    strides = (x.stride(0), x.stride(1), cos.stride(0), sin.stride(0))
    _rotary[rows, triton.cdiv(heads * dim, _ELEMENTS)](
        x,
        cos,
        sin,
        out,
        *strides,
        heads * dim,
        dim,
        _ELEMENTS,
        num_warps=8,
        enable_fp_fusion=False,
        **early_start(x.device),
    )
    return out


@triton.jit(do_not_specialize=["gate_up", "out", "stride", "size"])
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor, block: tl.constexpr, early: tl.constexpr
) -> None:
    await_turn(early)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(gate_up + row * stride + columns, columns < size).to(tl.float32)
    up = tl.load(gate_up + row * stride + size + columns, columns < size)
    tl.store(out + row * size + columns, gate * tl.sigmoid(gate) * up, columns < size)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _swiglu[rows, triton.cdiv(size, _ELEMENTS)](
        gate_up, out, gate_up.stride(0), size, _ELEMENTS, enable_fp_fusion=False, **early_start(out.device)
    )
    return out


@triton.jit(
    do_not_specialize=["key_cache", "value_cache", "slots", "keys", "values", "key_stride", "value_stride", "size"]
)
def _store_kv(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    size: tl.tensor,
    block: tl.constexpr,
    early: tl.constexpr,
) -> None:
    await_turn(early)
    row, cells = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, places = cells < size, tl.load(slots + row) * size + cells
    key, value = tl.load(keys + row * key_stride + cells, inside), tl.load(values + row * value_stride + cells, inside)
    tl.store(key_cache + places, key, inside)
    tl.store(value_cache + places, value, inside)


def store_kv(key_cache: Tensor, value_cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    size = key_cache.stride(0)
    _store_kv[len(slots), triton.cdiv(size, _ELEMENTS)](
        *(key_cache, value_cache, slots, keys, values, keys.stride(0), values.stride(0), size, _ELEMENTS),
        num_warps=8,
        **early_start(keys.device),
    )


@triton.jit(do_not_specialize=["logits", "out", "stride", "size"])
def _log_softmax(logits: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    # The peak starts finite, because a whole block may be masked out with -inf.
    peak, total = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, size, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < size, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    for start in range(0, size, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < size).to(tl.float32)
        tl.store(out + row * size + columns, x - peak - tl.log(total), columns < size)


def log_softmax(logits: Tensor) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, size, dtype=torch.float32)
    block, warps = (256, 2) if size <= 1024 else (16384, 32)
    _log_softmax[(rows,)](logits, out, logits.stride(0), size, block, num_warps=warps, enable_fp_fusion=False)
    return out
