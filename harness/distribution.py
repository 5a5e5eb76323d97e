"""The distribution that a sampler must draw from."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from specparity.engine.requests import Sampling

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def sampling_distribution(logprobs: Array, ids: Array, sampling: Sampling) -> Array:
    """[n, k] probabilities, in the columns of `logprobs`, after temperature, top-k and top-p."""
    order = np.lexsort((ids, -logprobs), axis=-1)
    ranked = np.take_along_axis(logprobs, order, axis=-1).astype(np.float64)
    weights = np.exp((ranked - ranked[:, :1]) / (sampling.temperature or 1))
    weights[:, 1 if sampling.greedy else sampling.top_k or ranked.shape[1] :] = 0
    weights /= weights.sum(axis=-1, keepdims=True)
    if sampling.top_p < 1:
        weights[:, 1:][weights.cumsum(axis=-1)[:, :-1] >= sampling.top_p] = 0
        weights /= weights.sum(axis=-1, keepdims=True)
    return np.take_along_axis(weights, order.argsort(axis=-1), axis=-1)
