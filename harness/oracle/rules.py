"""What a request's penalties and constraint do to the logits, one output token after another."""

import math

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.requests import Request
from specparity.harness.core.features import REPETITION_LAST, REPETITION_SKIPS_PROMPT


class Rules:
    def __init__(
        self, request: Request, vocab_size: int, like: Tensor, conventions: frozenset[str] = frozenset()
    ) -> None:
        insist(not request.options, f"the oracle has no generation option {', '.join(dict(request.options))}")
        self._sampling = request.sampling
        self._edges = [dict(edges) for edges in request.constraint.edges] if request.constraint else []
        highest = max((max(edges) for edges in self._edges), default=0)
        insist(highest < vocab_size, f"the constraint's token {highest} is outside the vocabulary of {vocab_size}")
        self._state = 0
        self._counts = like.new_zeros(vocab_size)
        self._in_prompt = torch.zeros_like(self._counts, dtype=torch.bool)
        self._in_prompt[list(request.prompt)] = REPETITION_SKIPS_PROMPT not in conventions
        self._repetition_last = REPETITION_LAST in conventions

    def apply(self, logits: Tensor) -> Tensor:
        """[vocab] for the next token."""
        if (sampling := self._sampling).penalized:
            factor, present = sampling.repetition_penalty, self._counts.sign()
            added = -sampling.frequency_penalty * self._counts - sampling.presence_penalty * present
            logits = logits + added if self._repetition_last else logits
            shrunk = torch.where(logits > 0, logits / factor, logits * factor)
            logits = torch.where(self._in_prompt | (present > 0), shrunk, logits)
            logits = logits if self._repetition_last else logits + added
        if self._edges:
            mask = torch.full_like(logits, -math.inf)
            mask[list(self._edges[self._state])] = 0
            logits = logits + mask
        return logits

    def advance(self, token: int) -> None:
        """A forbidden token has scored -inf already, and leaves the constraint where it was."""
        if self._sampling.penalized:
            self._counts[token] += 1
        if self._edges:
            self._state = self._edges[self._state].get(token, self._state)
