"""The model's own logprobs of committed tokens."""

from typing import NamedTuple

from torch import Tensor

from specparity.engine.ranking import best
from specparity.engine.runtime import Runtime


class Logprobs(NamedTuple):
    chosen: Tensor
    """[...]"""
    top: Tensor
    """[..., k]"""
    top_ids: Tensor


def logprobs_of(runtime: Runtime, logits: Tensor, tokens: Tensor, k: int) -> Logprobs:
    """`logits` [..., V] are the rows that `tokens` [...] were chosen from."""
    logprobs = runtime.kernels.log_softmax(logits.flatten(0, -2)).view(logits.shape)
    return Logprobs(logprobs.gather(-1, tokens[..., None])[..., 0], *best(logprobs, k))
