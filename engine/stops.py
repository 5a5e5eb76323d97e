"""Where a run of new tokens ends its request."""

from bisect import bisect_left
from collections.abc import Callable

from specparity.engine.requests import FinishReason, Request
from specparity.engine.sequence import Sequence


class Stops:
    def __init__(self, eos_tokens: frozenset[int], decode: Callable[[list[int]], str] | None) -> None:
        self.eos_tokens, self.decode = eos_tokens, decode

    def stop_token_end(self, request: Request, run: list[int]) -> int | None:
        """How many tokens of the run there are up to its first stop token."""
        stops = {*request.stop_tokens, *(() if request.ignore_eos else self.eos_tokens)}
        return next((count for count, token in enumerate(run, 1) if token in stops), None)

    def holds_stop_string(self, request: Request, output: list[int]) -> bool:
        assert self.decode is not None
        text = self.decode(output)
        return any(stop in text for stop in request.stop_strings)

    def stop_string_end(self, sequence: Sequence, run: list[int]) -> int | None:
        """How many tokens of the run it takes to complete a stop string."""
        request = sequence.request
        if not request.stop_strings or not self.holds_stop_string(request, sequence.output + run):
            return None
        return bisect_left(
            range(len(run)), True, key=lambda n: self.holds_stop_string(request, sequence.output + run[:n])
        )

    def cut(self, sequence: Sequence, run: list[int]) -> tuple[int, FinishReason | None]:
        """How many tokens of the run count, and why the request ends after them, if it does."""
        room = sequence.limit - len(sequence.tokens)
        run = run[:room]
        ends = (self.stop_token_end(sequence.request, run), self.stop_string_end(sequence, run))
        if any(ends):
            return min(filter(None, ends)), "stop"
        return len(run), "length" if len(run) == room else None

    def text(self, sequence: Sequence) -> str | None:
        if self.decode is None:
            return None
        text = self.decode(sequence.output)
        return text[: min((text.index(stop) for stop in sequence.request.stop_strings if stop in text), default=None)]
