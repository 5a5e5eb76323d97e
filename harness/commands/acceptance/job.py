"""From what the user asked for to a result. Everything that can be refused is refused before the weights load."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Request, Tokens
from specparity.engine.settings import Settings, TreeShape
from specparity.harness.baseline.noise import Noise
from specparity.harness.baseline.recording import read_recording
from specparity.harness.commands.acceptance.capacity import batch_size, check_memory, engine_settings
from specparity.harness.commands.acceptance.causes import Explained, likely_causes
from specparity.harness.commands.acceptance.counting import NEAR_TIE, count, generated, generated_in_batches, streamed
from specparity.harness.commands.acceptance.files import read_continuations, recorded
from specparity.harness.commands.acceptance.prompts import Encoded, encode_prompts
from specparity.harness.commands.acceptance.result import AcceptanceResult, Setup
from specparity.harness.commands.acceptance.serving import ask_server
from specparity.harness.core.checkpoints import locate_named
from specparity.harness.core.options import Options
from specparity.harness.core.tolerance import precision_named
from specparity.harness.oracle import DraftOracle, Oracle
from specparity.harness.oracle.acceptance import Continuation
from specparity.harness.oracle.checkpoint import CheckpointConfig
from specparity.harness.oracle.drafters.inner_mtp import HEAD_COUNTS, refuse_unreadable_head
from specparity.harness.oracle.drafting import kind_beside
from specparity.harness.oracle.target import OwnTarget
from specparity.harness.oracle.transformers_target import (
    TransformersModel,
    refuse_as_target,
    refuse_unknown,
    text_section,
)
from specparity.harness.prompts import Prompt

OnStatus = Callable[[str], None]

SMALL_MODEL_BYTES = 1 << 27
"""A target of this size in float32 runs in float64."""
DEFAULT_CONTEXT = 1 << 17


@dataclass(frozen=True)
class AcceptanceJob:
    model: str
    draft: str | None
    """None is the MTP head inside the target."""
    prompts: Path | None
    tokens: Path | None
    recording: Path | None
    server: Options | None
    num_steps: tuple[int, ...]
    topk: tuple[int, ...]
    num_draft_tokens: tuple[int, ...]
    max_new_tokens: int
    ignore_eos: bool
    chat_template: bool
    noise: float | None
    """None takes it from the engine's precision."""
    device: str
    head_conventions: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        insist(self.max_new_tokens >= 2, "--max-new-tokens must be 2 or more: prefill gives the first and is no step")
        insist(0 <= (self.noise or 0) < math.inf, f"--noise {self.noise} must be zero or a positive number")
        insist(not (self.server and (self.tokens or self.recording)), "name a server or a file of outputs, not both")
        insist(
            self.draft != "ngram" or not (self.server or self.recording),
            "--draft ngram is the reference engine's lookup, and other engines cannot be held to its rule",
        )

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
    size: int
    shapes: tuple[TreeShape, ...]
    prompts: str
    templated: int
    tokens: str
    noise: float = NEAR_TIE
    conventions: frozenset[str] = frozenset()


def run(job: AcceptanceJob, progress: OnStatus) -> AcceptanceResult:
    # Some GPU containers turn TF32 on, whose error is far above a near-tie.
    torch.set_float32_matmul_precision("highest")
    target = locate_named(job.model, partial(_vet_target, needs_head=job.draft is None))
    draft = target if job.draft is None else None if job.draft == "ngram" else locate_named(job.draft, refuse_unknown)
    dtype, oracle = "float32", Oracle(target, "float32", device=job.device)
    if isinstance(oracle.target, OwnTarget) and oracle.target.decoder.weights.size() <= SMALL_MODEL_BYTES:
        dtype, oracle = "float64", Oracle(target, "float64", device=job.device)
    kind = "mtp" if job.draft is None else kind_beside(oracle.target, draft) if draft else "ngram"
    drafter, shapes = oracle.drafter(kind, draft), job.shapes(kind)
    if job.server:
        source = _served(job, job.server, kind, oracle, drafter, progress)
    elif job.recording:
        recording = read_recording(job.recording)
        noise = _noise(str(recording.info.precision), recording.noise)
        source = _given(job.recording, recorded(recording, job.recording), oracle, drafter, shapes, noise)
        source = replace(source, conventions=recording.info.head_conventions)
    elif job.tokens:
        source = _given(job.tokens, read_continuations(job.tokens), oracle, drafter, shapes, NEAR_TIE)
    else:
        source = _generated(job, oracle, drafter, shapes, progress)
    drafter = oracle.drafter(kind, draft, source.conventions | job.head_conventions)
    noise, requests = source.noise if job.noise is None else job.noise, []
    for counted in count(oracle, drafter, source.shapes, source.continuations, noise):
        requests.append(counted)
        progress(f"counted {len(requests)} of {source.size} requests")
    setup = Setup(
        job.model,
        job.draft or job.model,
        kind,
        dtype,
        job.device,
        source.prompts,
        source.templated,
        source.tokens,
        noise,
    )
    result = Explained(setup, source.shapes, tuple(requests))
    if result.reached is False and drafter.drafter:
        origin = None if job.tokens else requests[0].continuation.origin
        return replace(result, causes=likely_causes(drafter.drafter, origin))
    return result


def _vet_target(path: Path, needs_head: bool) -> None:
    """Sees a hub model's config.json before its weights are downloaded."""
    if path.is_file():
        refuse_as_target(config := CheckpointConfig.read(path))
        # Qwen3-Next ships a head and does not say so.
        stated = config.get("model_type") == "qwen3_next" or any(map(text_section(config).get, HEAD_COUNTS))
        insist(stated or not needs_head, f"{path} states no MTP head, so name a drafter with --draft")
        if needs_head:
            refuse_unreadable_head(config)


def _generated(
    job: AcceptanceJob, oracle: Oracle, drafter: DraftOracle, shapes: tuple[TreeShape, ...], progress: OnStatus
) -> Source:
    encoded, lookahead = _encoded(job, oracle), max(shape.num_steps for shape in shapes)
    lengths = [len(prompt) + job.max_new_tokens + lookahead for prompt in encoded.prompts]
    check_memory(oracle, drafter, lengths, streaming=False)
    stops = () if job.ignore_eos else oracle.eos_tokens
    requests = [
        Request(str(number), prompt, job.max_new_tokens, ignore_eos=True, stop_tokens=stops)
        for number, prompt in enumerate(encoded.prompts)
    ]
    if isinstance(model := oracle.target.decoder, TransformersModel):
        size = batch_size(oracle, drafter, lengths)
        continuations = generated_in_batches(oracle, model, requests, lookahead, size, progress)
    else:
        continuations = generated(oracle, engine_settings(oracle, drafter, lengths), requests, lookahead, progress)
    return Source(continuations, len(requests), shapes, *_described(job, encoded))


def _served(
    job: AcceptanceJob, server: Options, kind: str, oracle: Oracle, drafter: DraftOracle, progress: OnStatus
) -> Source:
    encoded, shapes = _encoded(job, oracle), job.shapes(kind)
    insist(len(shapes) == 1, "a server runs one shape, so ask for one")
    check_memory(oracle, drafter, [len(prompt) + job.max_new_tokens for prompt in encoded.prompts], streaming=True)
    requests = [
        Request(str(number), prompt, job.max_new_tokens, ignore_eos=job.ignore_eos)
        for number, prompt in enumerate(encoded.prompts)
    ]
    asked = shapes[0] if job.num_steps or job.topk or job.num_draft_tokens else None
    served = ask_server(server, oracle.target.decoder.weights.folder, kind, asked, requests, progress)
    _check_requests(oracle, ((one.place, one.tokens) for one in served.continuations), 0)
    continuations, noise = streamed(oracle, drafter, served.continuations), _noise(served.precision, Noise())
    return Source(continuations, len(requests), (served.shape,), *_described(job, encoded), noise, served.conventions)


def _given(
    path: Path,
    given: list[Continuation],
    oracle: Oracle,
    drafter: DraftOracle,
    shapes: tuple[TreeShape, ...],
    noise: float,
) -> Source:
    _check_requests(oracle, ((one.place, one.tokens) for one in given), 0)
    insist(
        len(shapes) == 1 or not any(one.reported for one in given),
        f"{path} holds an engine's own counts, so ask for the one shape that the engine ran",
    )
    check_memory(oracle, drafter, [len(one.tokens) for one in given], streaming=True)
    prompts = f"{len(given)} from {path}; token ids, so no chat template was applied"
    tokens = "as given" + (", with the target's layers streamed" if isinstance(oracle.target, OwnTarget) else "")
    return Source(streamed(oracle, drafter, given), len(given), shapes, prompts, 0, tokens, noise)


def _encoded(job: AcceptanceJob, oracle: Oracle) -> Encoded:
    def check(prompt: Prompt, tokens: Tokens) -> None:
        _check_requests(oracle, [(prompt.place, tokens)], job.max_new_tokens)

    return encode_prompts(oracle.target.decoder.weights.folder, job.prompts, job.chat_template, check)


def _described(job: AcceptanceJob, encoded: Encoded) -> tuple[str, int, str]:
    return (
        f"{len(encoded.prompts)} {f'from {job.prompts}' if job.prompts else 'built in'}; {encoded.note}",
        encoded.templated,
        f"greedy, {'' if job.ignore_eos else 'up to EOS or '}{job.max_new_tokens} a prompt",
    )


def _noise(precision: str, measured: Noise) -> float:
    precision = precision_named(precision)
    return NEAR_TIE if precision in ("float32", "float64") else measured.tolerance(precision).regret


def _check_requests(oracle: Oracle, requests: Iterable[tuple[str, Tokens]], new_tokens: int) -> None:
    config = text_section(CheckpointConfig.read(oracle.target.decoder.weights.folder / "config.json"))
    context = config.size("max_position_embeddings", DEFAULT_CONTEXT)
    for place, tokens in requests:
        length = len(tokens) + new_tokens
        insist(length <= context, f"{place}: {length} tokens with the output exceed the target's context of {context}")
        try:
            oracle.target.check(tokens)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
