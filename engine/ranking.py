"""Choosing the best entries, with ties going to the lowest index on every device."""

import torch
from torch import Tensor


def best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest scores along the last dimension and their indices, best first."""
    if scores.shape[-1] <= 16 * k or k == 0:
        values, indices = scores.sort(dim=-1, descending=True, stable=True)
        return values[..., :k], indices[..., :k]
    # A few passes beat sorting a vocabulary, and `topk` leaves ties open.
    found = [scores.max(-1, keepdim=True)]
    for _ in range(k - 1):
        scores = scores.scatter(-1, found[-1].indices, -torch.inf)
        found.append(scores.max(-1, keepdim=True))
    return torch.cat([one.values for one in found], -1), torch.cat([one.indices for one in found], -1)


def take(source: Tensor, index: Tensor) -> Tensor:
    """`source[b, index[b, ...]]` for each b."""
    return source[torch.arange(len(source), device=source.device).view(-1, *[1] * (index.dim() - 1)), index]
