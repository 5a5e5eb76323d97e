"""Array arithmetic for the checks: differences, in which NaN always differs, and sampling distributions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import Sampling, Tokens
from specparity.harness.core.protocol import Scores

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def first_difference(expected: Tokens, actual: Tokens) -> int:
    pairs = enumerate(zip(expected, actual, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(expected), len(actual)))


def difference(expected: Array, actual: Array, limit: float) -> tuple[int, dict[str, Any]] | None:
    """The first row in which the arrays differ by more than `limit`, and its worst entry as a finding's details."""
    errors = np.abs(expected - actual)
    if not errors.size or errors.max() <= limit:
        return None
    errors = np.nan_to_num(errors, nan=np.inf).reshape(len(errors), -1)
    row = int((errors.max(1) > limit).argmax())
    column = errors[row].argmax()
    wanted, found = (f"{array[row].reshape(-1)[column]:.10g}" for array in (expected, actual))
    return row, {"expected": f"{wanted} ± {limit:.2g}", "actual": found, "margin": float(errors[row, column])}


def token_ranks(scores: Scores, tokens: Tokens) -> Array:
    """Each token's place among the scorer's likeliest, or -1 if it is not listed."""
    matches = scores.ids == np.array(tokens)[:, None]
    return np.where(matches.any(1), matches.argmax(1), -1)


def at_ranks(values: Array, places: Array, unlisted: Array | float) -> Array:
    return np.where(places >= 0, values[np.arange(len(places)), places], unlisted)


def kv_difference(expected: Array, actual: Array, limit: float) -> tuple[int, dict[str, Any]] | None:
    """`difference` for KV [layers, 2, positions, heads, dim]: the first wrong position, and its first wrong layer."""
    if not (wrong := difference(np.moveaxis(expected, 2, 0), np.moveaxis(actual, 2, 0), limit)):
        return None
    rows = (kv[:, :, wrong[0]].reshape(2 * len(kv), -1) for kv in (expected, actual))
    row, details = difference(next(rows), next(rows), limit) or wrong
    return wrong[0], details | {"actual": f"{details['actual']} in {'KV'[row % 2]} of attention layer {row // 2}"}


def sampling_distribution(logprobs: Array, ids: Array, sampling: Sampling, top_p_first: bool = False) -> Array:
    """[n, k] probabilities, in the columns of `logprobs`, after temperature, top-k and top-p."""
    order = np.lexsort((ids, -logprobs), axis=-1)
    ranked = np.take_along_axis(logprobs, order, axis=-1).astype(np.float64)
    weights = np.exp((ranked - ranked[:, :1]) / (sampling.temperature or 1))
    top_k = 1 if sampling.greedy else sampling.top_k or ranked.shape[1]
    if top_p_first:
        # At temperature 1 the logprobs are shares already, even if they list only some tokens.
        weights /= np.exp(-ranked[:, :1]) if sampling.temperature == 1 else weights.sum(axis=-1, keepdims=True)
        weights[:, top_k:] = 0
    else:
        weights[:, top_k:] = 0
        weights /= weights.sum(axis=-1, keepdims=True)
    if sampling.top_p < 1:
        weights[:, 1:][weights.cumsum(axis=-1)[:, :-1] >= sampling.top_p] = 0
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.take_along_axis(weights, order.argsort(axis=-1), axis=-1)
