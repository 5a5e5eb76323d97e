"""Generated requests, which resemble the earlier ones and end where the engine has a boundary."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from specparity.engine.constraints import Automaton
from specparity.engine.requests import PARAMETERS, Request, Sampling, Tokens
from specparity.engine.settings import Settings
from specparity.harness.commands.explore.settings import SeededRandom, block_size
from specparity.harness.core.features import Feature
from specparity.harness.prompts.tiny import random_prompt
from specparity.harness.workloads.builder import Builder

_LONGEST_PROMPT, _MOST_CHUNKS = 36, 5
_ALMOST_ONE = 1 - 2**-53

Submission = tuple[Request, str | None]
"""A request, and the source of its adapter."""


@dataclass(frozen=True)
class Requests:
    choose: SeededRandom
    settings: Settings
    make: Builder
    greedy: Callable[[Request, str | None], Tokens]
    """The oracle's output, from which stops and later turns are taken."""
    longest_output: int

    @property
    def longest_prompt(self) -> int:
        return min(_LONGEST_PROMPT, _MOST_CHUNKS * (self.settings.chunk_size or _LONGEST_PROMPT))

    def near_a_boundary(self, most: int) -> int:
        """A length from 1 to `most`: mostly at a multiple of a page, chunk, saved state or tree, or one off."""
        settings, choose = self.settings, self.choose
        block = block_size(settings)
        unit = choose.among(
            (block, block, settings.page_size, settings.chunk_size or 1, settings.shape.num_draft_tokens)
        )
        length = unit * choose.between(1, max(1, most // unit)) + choose.among((0, 0, 0, 1, -1))
        return max(1, min(length, most))

    def tokens(self, count: int) -> Tokens:
        return random_prompt(self.choose.between(0, 63), count)

    def fresh_prompt(self) -> Tokens:
        prompts = self.make.prompts
        if self.choose.one_in(4):
            return self.choose.among((*prompts.repetitive, *prompts.odd))
        length = self.near_a_boundary(min(self.choose.among((10, 18, 34)), self.longest_prompt))
        # Only a prompt that is longer than a block leaves something to reuse.
        too_short = length <= block_size(self.settings) < self.longest_prompt and not self.choose.one_in(4)
        return self.tokens(length + too_short * block_size(self.settings))

    def next_turn(self, earlier: Submission) -> Tokens:
        output = self.greedy(*earlier)
        kept = self.choose.among((len(output), self.choose.between(1, len(output))))
        return earlier[0].prompt + output[:kept] + self.tokens(self.choose.among((2, 0, 1, 5)))

    def related_prompt(self, earlier: Submission) -> Tokens:
        """The same prompt, a fork of it, or a turn that goes on from its output."""
        prompt, tail = earlier[0].prompt, self.tokens(self.choose.among((2, 0, 1, 5)))
        match self.choose.among(("same", "fork", "fork", "turn", "turn")):
            case "fork":
                prompt = prompt[: self.near_a_boundary(max(1, len(prompt) - 1))] + (tail or self.tokens(1))
            case "turn":
                prompt = self.next_turn(earlier)
        return prompt[: self.longest_prompt + self.longest_output]

    def drawn(self, sampling: Sampling, shaping: bool) -> Sampling:
        """With a value for each parameter that shapes the logits, or else for each of the others."""
        tried = {name: one.tries for name, one in PARAMETERS.items() if one.tries and one.shapes_logits == shaping}
        return replace(sampling, **{name: self.choose.among(values) for name, values in tried.items()})

    def sampled(self, sampling: Sampling) -> Sampling:
        """Random sampling parameters, always with a seed, so that a failure comes again."""
        choose, ends = self.choose, (0.0, _ALMOST_ONE)
        scripted = Feature.SCRIPTED_DRAWS in self.make.info.features and choose.one_in(6)
        sampling = self.drawn(sampling, shaping=False)
        return replace(sampling, draws=((choose.among(ends), choose.among(ends)),) * 4 if scripted else ())

    def constraint(self) -> Automaton:
        """A wide grammar that lets drafts through, or a ring of states that allow a few tokens and at last the EOS."""
        if not self.choose.one_in(3):
            return self.make.grammar(self.choose.between(0, 2))
        count = self.choose.between(1, 4)
        states = [set(self.tokens(self.choose.among((1, 2, 40)))) for _ in range(count)]
        states[-1].update(self.make.info.eos_tokens)
        return Automaton(tuple(tuple((t, (n + 1) % count) for t in sorted(state)) for n, state in enumerate(states)))

    def stopped(self, request: Request, source: str | None) -> Request:
        output = self.greedy(request, source)
        if self.choose.one_in(2):
            return replace(request, stop_tokens=(self.choose.among(output),))
        text = self.make.decode(output)
        start = self.choose.between(0, max(0, len(text) - 1))
        return replace(request, stop_strings=(text[start : start + self.choose.between(1, 4)] or "never",))

    def request(self, id: str, prompt: Tokens, adapter: str | None, source: str | None, rarity: int) -> Request:
        """A random request. Each extra, such as a penalty or a stop, comes once in `rarity` requests."""
        choose, sometimes = self.choose, partial(self.choose.one_in, rarity)
        sampling = self.drawn(Sampling(), shaping=True) if sometimes() else Sampling()
        to_a_boundary = self.near_a_boundary(len(prompt) + self.longest_output) - len(prompt)
        request = Request(
            id,
            prompt,
            to_a_boundary if to_a_boundary > 0 else choose.between(1, self.longest_output),
            adapter,
            self.sampled(sampling) if choose.one_in(2 * rarity) else sampling,
            ignore_eos=choose.one_in(2),
            logprobs=choose.among((0, 1, 5)) if sometimes() else None,
            prompt_logprobs=choose.one_in(3 * rarity),
            constraint=self.constraint() if sometimes() else None,
            conversation=choose.among((None, "a", "a", "b")) if Feature.TRACE in self.make.info.features else None,
        )
        return self.stopped(request, source) if sometimes() else request
