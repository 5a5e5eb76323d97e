"""`JudgedRun`: a run sorted by request, with its scorer and tolerance, and the text that findings show of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import SHAPING, Output, Request, Tokens, parameters_set
from specparity.engine.settings import Settings
from specparity.engine.trace import Admitted, Decoded, Prefilled, Released, Trace
from specparity.harness.checks.numbers import first_difference, sampling_distribution
from specparity.harness.checks.subject import HasOracle, Subject
from specparity.harness.core.protocol import Run, Scores
from specparity.harness.core.verdicts import EngineError, Finding, Ledger, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array
    from specparity.harness.oracle import DraftOracle, Oracle, Reading

PROMPT_TOKENS, BEFORE, AFTER = 64, 16, 8
"""How many tokens are shown: of the prompt's end, and on each side of the difference."""


@dataclass(frozen=True)
class GreedyChoice:
    """One greedy token. Its `regret` is the scorer's best logprob minus this token's."""

    regret: float
    margins: tuple[float, ...]
    """The best logprob minus each of the best `RIVALS`."""
    reproduce: str | None


@dataclass
class Admission:
    """The trace events of one request from an admission to the next release. A preemption starts a new one."""

    admitted: Admitted
    prefills: list[Prefilled] = field(default_factory=list)
    decodes: list[Decoded] = field(default_factory=list)
    released: Released | None = None


@dataclass
class RequestStory:
    """All that a run shows of one request."""

    request: Request
    """The request as it was submitted."""
    adapter: str | None
    """The source of its LoRA adapter."""
    output: Output
    """The engine's answer."""
    admissions: list[Admission] = field(default_factory=list)
    """Its trace events: `admitted`, `prefills`, `decodes` and `released`, for each time that it was scheduled."""
    decode: Callable[[Tokens], str] | None = None
    """Turns tokens into text. Set where findings should show text."""
    first_step_drafts: bool = False
    """As `EngineInfo.drafts_in_first_pass`."""

    @cached_property
    def tokens(self) -> Tokens:
        """The prompt followed by the output."""
        return self.request.prompt + self.output.tokens

    @property
    def decodes(self) -> list[Decoded]:
        """Its decoding steps, each with the draft tree and the accepted path. Empty without a trace."""
        return [event for admission in self.admissions for event in admission.decodes]

    @property
    def plain_greedy(self) -> bool:
        """Whether it is greedy without penalties, constraint or options, so each token is the model's best."""
        return self.request.sampling.greedy and not parameters_set(self.request, SHAPING)

    @property
    def repeatable(self) -> bool:
        return self.request.sampling.repeatable

    @property
    def ended_inside_a_run(self) -> bool:
        """Whether a stop or the length limit cut off tokens that its last step had accepted."""
        counts = self.output.acceptance
        bins = counts.steps_by_count if counts else None
        return bool(
            counts and bins and (not self.first_step_drafts) + bins.total() + counts.accepted > len(self.output.tokens)
        )

    def prefill_end(self, known: int) -> int:
        """Where prefill ends when `known` tokens exist: after the prompt, or before the last token on a resume."""
        return max(len(self.request.prompt), known - 1)

    def step_of(self, position: int) -> int | None:
        """The engine step that gave the token at this position, counted from the prompt's start. Needs a trace."""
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
        """A finding about token `index` of the output."""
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
    """A run that has passed every check: what the `run` and `baseline` fixtures return."""

    def __init__(self, subject: Subject, played: Run) -> None:
        self.subject, self.played = subject, played
        self.settings: Settings = played.settings
        """The settings as they took effect, which on a server may differ from those asked for."""
        self.trace: Trace | None = played.trace
        """What the engine did, step by step. None on a server."""
        self.outputs: Mapping[str, Output] = played.outputs
        """The engine's answers, by request id."""
        self.info, self.tolerance = subject.driver.describe(), subject.tolerance(played.settings)
        self.scorer = subject.scorer(played.settings)
        self.oracle: Oracle | None = subject.oracle(played.settings) if isinstance(subject, HasOracle) else None
        self.drafter: DraftOracle | None = (
            subject.draft_oracle(played.settings) if isinstance(subject, HasOracle) else None
        )
        decode = None if played.trace else subject.decode
        self.stories: dict[str, RequestStory] = {
            request.id: RequestStory(
                request, adapter, played.outputs[request.id], [], decode, self.info.drafts_in_first_pass
            )
            for request, adapter in played.scenario.submissions()
        }
        """Each request with its output and its trace events, by request id."""
        if shown := played.trace or played.probed:
            _tell(self.stories, shown)
        self.evidence: Counter[str] = Counter()
        """How often each `Evidence` was seen in this run, as in `run.evidence[Evidence.CACHE_HITS]`."""
        self.findings: list[Finding] = []
        """What the checks on the trace have found so far."""
        self.wrong_counts: Finding | None = None
        self.misfit = ""
        self.unseen: set[str] = set()
        self.within_noise = False
        self.choices: dict[Hashable, GreedyChoice] = {}
        """Where noise is allowed: each greedy choice, by its adapter and the tokens before it."""
        self.ledger = Ledger()
        """The ledger of the case that made the run. Later comparisons count their evidence there."""
        self._scores: dict[str, Scores] = {}

    def forced(self, admission: Admission) -> tuple[Tokens, ...] | None:
        """The engine's routing choices, for the oracle to follow where noise can flip one. They are judged apart."""
        return None if self.tolerance.exact or admission.released is None else admission.released.routing

    def reading(self, story: RequestStory, admission: Admission) -> Reading:
        """The oracle's logits and KV for all the tokens of this request that the target read."""
        assert self.oracle is not None
        return self.oracle.read(
            story.tokens[: story.prefill_end(len(story.tokens))], story.adapter, self.forced(admission)
        )

    def scores(self, story: RequestStory) -> Scores:
        """The scorer's likeliest tokens at each position of the story's output."""
        if story.request.id not in self._scores:
            self._scores[story.request.id] = self._score(story)
        return self._scores[story.request.id]

    def knows_top_p(self, story: RequestStory) -> bool:
        """Where top-p comes before top-k, its cut after a temperature depends on the tokens that are not listed."""
        sampling = story.request.sampling
        both = self.info.top_p_before_top_k and sampling.top_k and sampling.top_p < 1 and sampling.temperature != 1
        return not both or self.scores(story).ids.shape[1] == self.info.vocab_size

    def shares(self, story: RequestStory, top_p: float | None = None) -> Array:
        """The chance of each of the scores' tokens. A top-p whose cut is not known cuts nothing."""
        scores, sampling = self.scores(story), story.request.sampling
        sampling = replace(sampling, top_p=(top_p or sampling.top_p) if self.knows_top_p(story) else 1.0)
        return sampling_distribution(scores.logprobs, scores.ids, sampling, self.info.top_p_before_top_k)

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


def _settings(request: Request) -> Iterator[str]:
    for record in (request, request.sampling):
        for one in fields(record):
            value = getattr(record, one.name)
            if value != one.default and one.name not in ("id", "prompt", "sampling"):
                yield "a constraint" if one.name == "constraint" else f"{one.name}={value!r}"


def context(request: Request, output: Tokens, expected: Tokens, decode: Callable[[Tokens], str]) -> str:
    """The decoded prompt, outputs and settings for a finding. `expected` is empty if the tokens are right."""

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
