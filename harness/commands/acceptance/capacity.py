"""Refusing what cannot fit, from the checkpoints' headers and before any weight is loaded."""

import os
from pathlib import Path

import torch

from specparity.engine.errors import insist
from specparity.engine.settings import Settings
from specparity.harness.commands.acceptance.counting import STREAMED_TOKENS
from specparity.harness.oracle import DraftOracle, Oracle
from specparity.harness.oracle.decoder import Decoder
from specparity.harness.oracle.target import OwnTarget
from specparity.harness.oracle.transformers_target import TransformersModel

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
MOST_SEATS = 128
PREFILL_ROWS = 512
"""The reference engine's rows in one step."""
_VALUES_A_LAYER = 5
"""A token's state, keys and values in a layer of any family, at most, in units of the model's width."""


def check_memory(oracle: Oracle, drafter: DraftOracle, lengths: list[int], streaming: bool) -> None:
    device = oracle.target.decoder.weights.device
    need, have = needed(oracle, drafter, lengths, streaming), available(device)
    streamed = needed(oracle, drafter, lengths, streaming=True)
    hint = f"; on given outputs the layers are streamed, in {_amount(streamed)}" if streamed <= have else ""
    insist(
        need <= have,
        f"the models and a request of {max(lengths)} tokens need {_amount(need)}, "
        f"and {device} has {_amount(have)}{hint}",
    )


def engine_settings(oracle: Oracle, drafter: DraftOracle, lengths: list[int]) -> Settings:
    """Settings for generating, with as many requests at once as fit a third of the spare memory."""
    assert isinstance(oracle.target, OwnTarget)
    arch, weights = oracle.target.decoder.arch, oracle.target.decoder.weights
    spare = available(weights.device) - needed(oracle, drafter, lengths, streaming=False)
    # One running request's keys and values, with one layer's gathered again, and its logits.
    seat = (
        max(lengths) * (arch.depth + 1) * 2 * arch.kv_heads * arch.head_dim + arch.vocab_size
    ) * weights.dtype.itemsize
    return Settings(
        drafter=None,
        page_size=16,
        chunk_size=PREFILL_ROWS,
        strict=False,
        max_num_seqs=max(1, min(len(lengths), MOST_SEATS, spare // 3 // seat)),
        max_model_len=max(lengths),
        max_num_batched_tokens=PREFILL_ROWS,
        device=weights.device,
        dtype=str(weights.dtype).removeprefix("torch."),
    )


def batch_size(oracle: Oracle, drafter: DraftOracle, lengths: list[int]) -> int:
    """How many requests transformers may generate at once: as many as fit a third of the spare memory."""
    arch, weights = oracle.target.decoder.arch, oracle.target.decoder.weights
    spare = available(weights.device) - needed(oracle, drafter, lengths, streaming=False)
    seat = max(lengths) * (_VALUES_A_LAYER * arch.depth * arch.width) * weights.dtype.itemsize
    return max(1, min(len(lengths), MOST_SEATS, spare // 3 // seat))


def needed(oracle: Oracle, drafter: DraftOracle, lengths: list[int], streaming: bool) -> int:
    """An estimate of the bytes, for requests of these lengths."""
    target, longest = oracle.target.decoder, max(lengths)
    assert isinstance(target, Decoder | TransformersModel)
    weights, arch = target.weights, target.arch
    taps = drafter.drafter.taps if drafter.drafter else ()
    draft = _resident(drafter.drafter.net, longest) if drafter.drafter else 0
    # Attention scores for every head: the oracle's on CUDA, which has no fused kernel for it, and the engine's.
    rows = longest if weights.device != "cpu" else 0 if streaming else min(longest, PREFILL_ROWS)
    # With those and a request's logits in three forms, and a pass's mask.
    work = longest * (longest + 3 * (arch.vocab_size + arch.heads * rows)) * weights.dtype.itemsize
    if isinstance(target, TransformersModel):  # It is never streamed, and a quantized one grows when it is loaded.
        values = target.outline.num_parameters() + longest * _VALUES_A_LAYER * arch.depth * arch.width
        return draft + work + int(values) * weights.dtype.itemsize
    if not streaming:
        return draft + work + _resident(target, longest)
    layer = max(weights.size(f"layers.{index}.") for index in range(arch.depth))
    tokens = max(longest, min(sum(lengths), STREAMED_TOKENS))
    states = tokens * (len(taps) + 2) * arch.width * weights.dtype.itemsize
    return draft + work + weights.size() - weights.size("layers.") + layer + states


def _resident(model: Decoder, length: int) -> int:
    """The weights, and each layer's input, keys and values."""
    arch = model.arch
    values = length * arch.depth * (arch.width + 2 * arch.kv_heads * arch.head_dim)
    return model.weights.size() + values * model.weights.dtype.itemsize


def available(device: str) -> int:
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0]
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def _amount(size: int) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.0f} MiB"
