"""From what the user asked for to a result. Everything that can be refused is refused before the weights load."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import Settings, TreeShape
from specparity.harness.acceptance.capacity import check_memory
from specparity.harness.acceptance.continuations import Continuation, generated, read_continuations, streamed
from specparity.harness.acceptance.counting import count
from specparity.harness.acceptance.prompts import encode_prompts
from specparity.harness.acceptance.result import Result, Setup
from specparity.harness.checkpoints import locate
from specparity.harness.oracle import DraftOracle, Oracle, drafter_kind
from specparity.harness.oracle.config import Config

SMALL_MODEL_BYTES = 1 << 27
"""A target of this size in float32 runs in float64."""
DEFAULT_CONTEXT = 1 << 17


@dataclass(frozen=True)
class Job:
    model: str
    draft: str
    prompts: Path | None
    tokens: Path | None
    num_steps: tuple[int, ...]
    topk: tuple[int, ...]
    num_draft_tokens: tuple[int, ...]
    max_new_tokens: int
    ignore_eos: bool
    chat_template: bool
    noise: float
    device: str

    def __post_init__(self) -> None:
        insist(self.max_new_tokens >= 2, "--max-new-tokens must be 2 or more: prefill gives the first and is no step")
        insist(0 <= self.noise < math.inf, f"--noise {self.noise} must be zero or a positive number")

    def shapes(self, kind: str) -> tuple[TreeShape, ...]:
        """The flags pair up in order, and one that is given once holds for every shape."""
        flags = {"num_steps": self.num_steps, "topk": self.topk, "num_draft_tokens": self.num_draft_tokens}
        total = max(1, *map(len, flags.values()))
        for name, values in flags.items():
            flag = "--" + name.replace("_", "-")
            insist(len(values) in (0, 1, total), f"{flag} is given {len(values)} times: give it once, or {total} times")
        steps, topk, nodes = (values * total if len(values) == 1 else values for values in flags.values())
        usual = Settings()
        asked = zip(
            steps or [usual.num_steps] * total, topk or [usual.topk] * total, nodes or [None] * total, strict=True
        )
        return tuple(Settings(drafter=kind, num_steps=s, topk=k, num_draft_tokens=n).shape for s, k, n in asked)


@dataclass(frozen=True)
class Source:
    """Where a job's tokens come from. `continuations` does its work as it is iterated."""

    continuations: Iterable[Continuation]
    lengths: list[int]
    prompts: str
    templated: int
    tokens: str


def run(job: Job, progress: Callable[[int, int], None]) -> Result:
    target, draft = locate(job.model), None if job.draft == "ngram" else locate(job.draft)
    dtype, oracle = "float32", Oracle(target, "float32", device=job.device)
    if oracle.target.decoder.weights.size() <= SMALL_MODEL_BYTES:
        dtype, oracle = "float64", Oracle(target, "float64", device=job.device)
    kind = drafter_kind(draft) if draft else "ngram"
    drafter, shapes = oracle.drafter(kind, draft), job.shapes(kind)
    source = _given(job.tokens, oracle, drafter, shapes) if job.tokens else _generated(job, oracle, shapes)
    check_memory(oracle, drafter, source.lengths, streaming=job.tokens is not None)
    requests = []
    for counted in count(oracle, drafter, shapes, source.continuations):
        requests.append(counted)
        progress(len(requests), len(source.lengths))
    setup = Setup(
        job.model, job.draft, kind, dtype, job.device, source.prompts, source.templated, source.tokens, job.noise
    )
    return Result(setup, shapes, tuple(requests))


def _generated(job: Job, oracle: Oracle, shapes: tuple[TreeShape, ...]) -> Source:
    encoded = encode_prompts(oracle.target.decoder.weights.folder, job.prompts, job.chat_template)
    _check_requests(oracle, zip(encoded.places, encoded.prompts, strict=True), job.max_new_tokens)
    lookahead = max(shape.num_steps for shape in shapes)
    return Source(
        generated(oracle, encoded.prompts, job.max_new_tokens, job.ignore_eos, lookahead),
        [len(prompt) + job.max_new_tokens + lookahead for prompt in encoded.prompts],
        f"{len(encoded.prompts)} {f'from {job.prompts}' if job.prompts else 'built in'}; {encoded.note}",
        encoded.templated,
        f"greedy, {'' if job.ignore_eos else 'up to EOS or '}{job.max_new_tokens} a prompt",
    )


def _given(path: Path, oracle: Oracle, drafter: DraftOracle, shapes: tuple[TreeShape, ...]) -> Source:
    given = read_continuations(path)
    _check_requests(oracle, ((one.place, one.tokens) for one in given), 0)
    insist(
        len(shapes) == 1 or not any(one.reported for one in given),
        f"{path} holds an engine's accepted_per_step, so ask for the one shape that the engine ran",
    )
    return Source(
        streamed(oracle, drafter, given),
        [len(one.tokens) for one in given],
        f"{len(given)} from {path}; token ids, so no chat template was applied",
        0,
        "as given, with the target's layers streamed",
    )


def _check_requests(oracle: Oracle, requests: Iterable[tuple[str, Tokens]], new_tokens: int) -> None:
    config = Config.read(oracle.target.decoder.weights.folder / "config.json")
    context = config.size("max_position_embeddings", DEFAULT_CONTEXT)
    for place, tokens in requests:
        length = len(tokens) + new_tokens
        insist(length <= context, f"{place}: {length} tokens with the output exceed the target's context of {context}")
        try:
            oracle.target.check(tokens)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
