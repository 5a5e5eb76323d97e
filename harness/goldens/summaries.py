"""The short forms in which a golden holds requests, paths and KV."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from specparity.engine.requests import Request, Tokens

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def request_digest(request: Request, adapter: str | None) -> str:
    """Of what the answer depends on, so that a changed workload is told from a wrong engine."""
    question = request.prompt, request.max_new_tokens, request.ignore_eos, adapter
    return hashlib.sha256(repr(question).encode()).hexdigest()[:12]


def spelled(paths: Iterable[Tokens]) -> str:
    return " | ".join(" ".join(map(str, path)) or "-" for path in paths)


def kv_summary(kv: Array) -> Array:
    """For the keys and the values of each layer, a fixed projection of unit length that every position moves."""
    rows = kv.reshape(2 * len(kv), -1).astype(float)
    weights = np.sin(np.arange(rows.shape[1], dtype=float) ** 2)
    summary: Array = rows @ (weights / np.linalg.norm(weights))
    return summary
