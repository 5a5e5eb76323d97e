"""Long prompts, a server's own boundaries, and load."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice

from specparity.engine.requests import Request, Tokens
from specparity.engine.scenario import Abort, ScenarioEvent, Wait
from specparity.harness.workloads.builder import Builder

BRIEF = 12
"""The tokens of an output whose length is not at issue: a few steps."""
ARRIVALS = 0.01
"""Seconds between staggered requests."""


@dataclass(frozen=True)
class Reach:
    """The `reach` fixture: how far a run goes on a server. It builds requests of that size that fit the context."""

    workloads: Builder
    """The case's `workloads`."""
    prompt_tokens: int
    """4,096, and 32,768 under `--full`."""
    new_tokens: int
    """512, and 2,048 under `--full`."""
    at_once: int
    """48 requests, and 256 under `--full`."""

    @classmethod
    def of(cls, workloads: Builder, full: bool) -> "Reach":
        """That of a default run, or of one with `--full`."""
        return cls(workloads, *((32768, 2048, 256) if full else (4096, 512, 48)))

    def fitted(self, tokens: int, beside: int) -> int:
        """`tokens`, or as many as the context has room for beside that many others."""
        return min(tokens, (self.workloads.info.context or 1 << 30) - 1 - beside)

    def longest_prompt(self, new_tokens: int) -> int:
        """`prompt_tokens`, or more to pass the model's window."""
        window = self.workloads.info.boundaries.get("window", 0)
        passable = self.fitted(window + BRIEF, new_tokens) > window
        return self.fitted(max(self.prompt_tokens, window + BRIEF if passable else 0), new_tokens)

    def document(self, length: int, start: int = 0) -> Tokens:
        """That many tokens of the run's prompts, from the `start`th on. If there is room, a repetitive one ends it."""
        prompts = self.workloads.prompts
        end = prompts.repetitive[0][1:] if length > 2 * len(prompts.repetitive[0]) else ()
        text = chain.from_iterable(prompt[1:] or prompt for prompt in (*prompts.long, *prompts.short))
        return (prompts.long[0][0], *islice(cycle(text), start, start + length - 1 - len(end)), *end)

    def at_boundaries(self) -> Iterator[Request]:
        """Prompts that end just before, on and after each of the server's boundaries, and outputs that do."""
        info, longest = self.workloads.info, self.longest_prompt(BRIEF + 1)
        for size, name in sorted({size: name for name, size in info.boundaries.items() if size <= longest}.items()):
            for length in (size - 1, size, size + 1):
                yield self._request(f"prompt of {length} at the {name}", self.document(length), BRIEF)
                start = max(size - BRIEF, 1)
                yield self._request(f"end at {length} at the {name}", self.document(start), max(length - start, 1))
        if info.context and (start := self.fitted(info.context, BRIEF)) <= longest + BRIEF:
            for count in (BRIEF - 1, BRIEF):
                yield self._request(f"end at {start + count} at the context", self.document(start), count)

    def crowd(self, name: str, count: int) -> list[Request]:
        """Requests of different prompts and lengths, so that their batch drains through every size."""
        return [self._request(f"{name}{n}", self.document(4 + n % 13, 3 * n), BRIEF + n % 24) for n in range(count)]

    def staggered(self, name: str, canary: Request) -> Iterator[Request | ScenarioEvent]:
        """A crowd that arrives one by one. Every fourth is aborted, and every eighth is followed by the canary."""
        aborted = []
        for n, request in enumerate(self.crowd(name, self.at_once)):
            if n % 4 == 1:
                request = self._request(request.id, request.prompt, self.fitted(self.new_tokens, len(request.prompt)))
                aborted.append(Abort(request.id))
            yield request
            if n % 8 == 7:
                yield self._request(f"{canary.id} {n}", canary.prompt, canary.max_new_tokens)
            yield Wait(n % 2, ARRIVALS)
        yield from aborted

    def _request(self, id: str, prompt: Tokens, count: int) -> Request:
        return self.workloads.request(id, prompt, max_new_tokens=count, ignore_eos=True)
