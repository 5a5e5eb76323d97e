"""A run, rearranged by request, with all that is needed to judge it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import SHAPING, Output, Request, Tokens, parameters_set
from specparity.engine.trace import Admitted, Decoded, Prefilled, Released, Trace
from specparity.harness.checks.numbers import first_difference
from specparity.harness.checks.subject import HasOracle, Subject
from specparity.harness.core.protocol import Run, Scores
from specparity.harness.core.verdicts import EngineError, Finding, Ledger, Phase

if TYPE_CHECKING:
    from specparity.harness.oracle import DraftOracle, Oracle, Reading


@dataclass(frozen=True)
class GreedyChoice:
    """One greedy token."""

    regret: float
    margins: tuple[float, ...]
    """The best logprob minus each of the best `RIVALS`."""
    reproduce: str | None


@dataclass
class Admission:
    """What a request did between one admission and the release that followed."""

    admitted: Admitted
    prefills: list[Prefilled] = field(default_factory=list)
    decodes: list[Decoded] = field(default_factory=list)
    released: Released | None = None


@dataclass
class RequestStory:
    """One request from start to end."""

    request: Request
    adapter: str | None
    """The source of its LoRA adapter."""
    output: Output
    admissions: list[Admission] = field(default_factory=list)
    decode: Callable[[Tokens], str] | None = None
    """Set where a finding should show text."""
    first_step_drafts: bool = False
    """The pass over the prompt is a step too, and gives no token before it."""

    @cached_property
    def tokens(self) -> Tokens:
        return self.request.prompt + self.output.tokens

    @property
    def decodes(self) -> list[Decoded]:
        return [event for admission in self.admissions for event in admission.decodes]

    @property
    def plain_greedy(self) -> bool:
        """Each token is the highest of the model's own logits."""
        return self.request.sampling.greedy and not parameters_set(self.request, SHAPING)

    @property
    def repeatable(self) -> bool:
        return self.request.sampling.repeatable

    @property
    def ended_inside_a_run(self) -> bool:
        """Its steps gave more tokens than the output kept."""
        counts = self.output.acceptance
        bins = counts.steps_by_count if counts else None
        return bool(
            counts and bins and (not self.first_step_drafts) + bins.total() + counts.accepted > len(self.output.tokens)
        )

    def prefill_end(self, known: int) -> int:
        """Of `known` tokens, the target reads the whole prompt, and of the output all but the last."""
        return max(len(self.request.prompt), known - 1)

    def step_of(self, position: int) -> int | None:
        """The step that gave the token at this position."""
        for admission in self.admissions:
            if admission.prefills and admission.prefills[-1].end == position:
                return admission.prefills[-1].step
            for event in admission.decodes:
                if event.root < position <= event.root + len(event.tokens):
                    return event.step
        return None

    def finding(self, phase: Phase, claim: str, step: int | None = None, **details: Any) -> Finding:
        if self.decode:
            with suppress(EngineError):  # The tokenizer may have died with its server.
                expected = details.get("expected_tokens", ())
                details["context"] = context(self.request, self.output.tokens, expected, self.decode)
        return Finding(phase, claim, self.request.id, step, reproduce=self.output.reproduce, **details)

    def finding_at(self, phase: Phase, claim: str, index: int, **details: Any) -> Finding:
        """About the output's token `index`."""
        position = len(self.request.prompt) + index
        return self.finding(phase, claim, self.step_of(position), position=position, **details)


def _tell(stories: dict[str, RequestStory], trace: Trace) -> None:
    for event in trace.events:
        match event:
            case Admitted():
                stories[event.request].admissions.append(Admission(event))
            case Prefilled():
                stories[event.request].admissions[-1].prefills.append(event)
            case Decoded():
                stories[event.request].admissions[-1].decodes.append(event)
            case Released():
                stories[event.request].admissions[-1].released = event


class JudgedRun:
    def __init__(self, subject: Subject, played: Run) -> None:
        self.subject, self.played, self.settings, self.trace = subject, played, played.settings, played.trace
        self.outputs = played.outputs
        self.info, self.tolerance = subject.driver.describe(), subject.tolerance(played.settings)
        self.scorer = subject.scorer(played.settings)
        self.oracle: Oracle | None = subject.oracle(played.settings) if isinstance(subject, HasOracle) else None
        self.drafter: DraftOracle | None = (
            subject.draft_oracle(played.settings) if isinstance(subject, HasOracle) else None
        )
        decode = None if played.trace else subject.decode
        self.stories = {
            request.id: RequestStory(
                request, adapter, played.outputs[request.id], [], decode, self.info.drafts_in_first_pass
            )
            for request, adapter in played.scenario.submissions()
        }
        if played.trace:
            _tell(self.stories, played.trace)
        self.evidence: Counter[str] = Counter()
        self.findings: list[Finding] = []
        """What the checks on the trace have found so far."""
        self.wrong_counts: Finding | None = None
        self.within_noise = False
        self.choices: dict[Hashable, GreedyChoice] = {}
        """Under noise, the greedy tokens by all that came before them."""
        self.ledger = Ledger()
        """That of the case which made the run, where later comparisons count their evidence."""
        self._scores: dict[str, Scores] = {}

    def forced(self, admission: Admission) -> tuple[Tokens, ...] | None:
        """Noise can flip a routing choice, so there the oracle follows the engine's and judges them apart."""
        return None if self.tolerance.exact or admission.released is None else admission.released.routing

    def reading(self, story: RequestStory, admission: Admission) -> Reading:
        """The oracle's pass over all that the target read of the story."""
        assert self.oracle is not None
        return self.oracle.read(
            story.tokens[: story.prefill_end(len(story.tokens))], story.adapter, self.forced(admission)
        )

    def scores(self, story: RequestStory) -> Scores:
        """The reference's view of each of the story's output tokens."""
        if story.request.id not in self._scores:
            self._scores[story.request.id] = self._score(story)
        return self._scores[story.request.id]

    def _score(self, story: RequestStory) -> Scores:
        request, tokens = story.request, story.output.tokens
        if self.oracle is None or not any(map(self.forced, story.admissions)):
            return self.scorer.score(request, tokens, story.adapter)
        whole = [
            self.oracle.score(request, tokens, story.adapter, self.forced(admission)) for admission in story.admissions
        ]
        starts = [admission.admitted.known - len(request.prompt) for admission in story.admissions]
        parts = [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
        return Scores(
            *(
                np.concatenate([getattr(scores, name)[part] for scores, part in zip(whole, parts, strict=True)])
                for name in ("ids", "logprobs", "raw")
            )
        )


PROMPT_TOKENS, BEFORE, AFTER = 64, 16, 8
"""How many tokens are shown: of the prompt's end, and on each side of the difference."""


def _settings(request: Request) -> Iterator[str]:
    for record in (request, request.sampling):
        for one in fields(record):
            value = getattr(record, one.name)
            if value != one.default and one.name not in ("id", "prompt", "sampling"):
                yield "a constraint" if one.name == "constraint" else f"{one.name}={value!r}"


def context(request: Request, output: Tokens, expected: Tokens, decode: Callable[[Tokens], str]) -> str:
    """`expected` is empty where the tokens are not what is wrong."""

    def text(tokens: Tokens, start: int, end: int) -> str:
        shown = repr(decode(tokens[max(start, 0) : end]))
        return f"{'...' if start > 0 else ''}{shown}{'...' if end < len(tokens) else ''}"

    at = first_difference(expected, output) if expected else BEFORE
    lines = {
        "prompt": text(request.prompt, len(request.prompt) - PROMPT_TOKENS, len(request.prompt)),
        "right": text(expected, at - BEFORE, at + AFTER) if expected else None,
        "output": text(output, at - BEFORE, at + AFTER),
        "settings": ", ".join(_settings(request)),
    }
    return "\n".join(f"{name + ':':<10}{line}" for name, line in lines.items() if line)
