"""One way to ask what is right. The oracle, a baseline engine and a recording each answer it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from specparity.engine.requests import Request, Tokens

if TYPE_CHECKING:
    from specparity.engine.trace import Array


@dataclass(frozen=True)
class Scores:
    """The k likeliest tokens at each of n output positions, given the prompt and the tokens before."""

    ids: Array
    """[n, k], best first. Short rows are filled with -1."""
    logprobs: Array
    """[n, k], after the request's penalties, options and constraint and before its temperature. Filled with -inf."""
    raw: Array
    """[n, k]: the model's own logprobs of the same ids. NaN where an outside engine does not list one."""
    returned: Array | None = None
    """[n, k]: what a baseline returns for the same ids, where the request's penalties may have a part in that."""


class Reference(Protocol):
    def score(self, request: Request, tokens: Tokens, adapter: str | None) -> Scores:
        """Teacher-force `tokens` after the request's prompt. `adapter` is the source of its LoRA adapter."""
