"""A user's own golden: what one release of an engine answered, stored so that the next can be judged without it."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.harness.baseline.noise import Noise, ScoredOutput
from specparity.harness.clients.calls import Row
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.files import read_text, write_whole
from specparity.harness.core.validation import check_counts, check_schema, validated
from specparity.harness.prompts.records import Prompts

SCHEMA = 1
KIND = "specparity recording"
MAX_RECORDING_BYTES = 1 << 30
GROUPS = ("short", "long", "repetitive", "odd")


@dataclass(frozen=True)
class Recording:
    info: EngineInfo
    prompts: Prompts
    noise: Noise
    scored_outputs: tuple[ScoredOutput, ...]


def write_recording(recording: Recording, path: Path) -> None:
    """JSON with one output a line, so that a new recording diffs by request."""
    info = recording.info
    conventions = {"head_conventions": sorted(info.head_conventions)} if info.head_conventions else {}
    head = {
        "kind": KIND,
        "schema": SCHEMA,
        "engine": {name: getattr(info, name) for name in ("name", "version", "model", "precision", "identity")}
        | conventions,
        "noise": asdict(recording.noise),
        "prompts": asdict(recording.prompts),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    rows = ",\n".join(json.dumps(_stored(scored), separators=(",", ":")) for scored in recording.scored_outputs)
    write_whole(path, "{" + ",\n".join([*lines, f'"takes": [\n{rows}\n]']) + "}\n")


@dataclass(frozen=True)
class _StoredEngine:
    """A user's client may have given numbers or None for any of these."""

    name: Any
    version: Any
    model: Any
    precision: Any
    identity: dict[str, Any]
    head_conventions: tuple[str, ...] = ()

    @property
    def info(self) -> EngineInfo:
        name, version, model, precision = map(str, (self.name, self.version, self.model, self.precision))
        identity = {key: str(value) for key, value in self.identity.items()}
        known = EngineInfo(name, version, model, frozenset(), precision, identity=identity)
        return replace(known, head_conventions=frozenset(self.head_conventions))


@dataclass(frozen=True)
class _StoredOutput:
    prompt: Tokens
    max_new_tokens: int
    tokens: Tokens
    accepted: int | None
    top_logprobs: tuple[Row, ...]
    cold_top_logprobs: tuple[Row, ...]
    accepted_per_step: tuple[int, ...] | None = None
    histogram: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for rows in (self.top_logprobs, self.cold_top_logprobs):
            fits = self.tokens and len(rows) == len(self.tokens) and all(rows)
            insist(fits, f"it has {len(self.tokens)} tokens and {sum(map(bool, rows))} rows of logprobs")
        listed = (token for row in (*self.top_logprobs, *self.cold_top_logprobs) for token, _ in row)
        counts = (self.max_new_tokens, self.accepted or 0, *(self.accepted_per_step or ()), *(self.histogram or ()))
        check_counts("its tokens and counts", (*self.prompt, *self.tokens, *listed, *counts))

    def scored(self, number: int) -> ScoredOutput:
        request, finer = (
            Request(f"recorded-{number}", self.prompt, self.max_new_tokens),
            (self.accepted_per_step, self.histogram),
        )
        acceptance = None if self.accepted is None else Acceptance(self.accepted, None, *finer)
        return ScoredOutput(request, self.tokens, self.top_logprobs, acceptance, self.cold_top_logprobs)


@dataclass(frozen=True)
class _RecordingFile:
    schema: int
    engine: _StoredEngine
    noise: Noise
    prompts: Prompts
    takes: tuple[_StoredOutput, ...]


def read_recording(path: Path) -> Recording:
    text = read_text(path, MAX_RECORDING_BYTES)
    try:
        stored = json.loads(text)
        insist(isinstance(stored, dict) and stored.get("kind") == KIND, "`specparity record` did not write this file")
        check_schema(stored, SCHEMA)
        file = validated(_RecordingFile, stored, extra_keys=True)
        groups = [getattr(file.prompts, group) for group in GROUPS]
        insist(file.takes and all(group and all(group) for group in groups), "a list of prompts or outputs is empty")
        check_counts("its prompts", (token for group in groups for prompt in group for token in prompt))
        check_counts("its lengths", (file.prompts.new_tokens, file.noise.positions))
        insist(stored["noise"].keys() >= vars(file.noise).keys(), f"its noise needs {', '.join(vars(file.noise))}")
        outputs = tuple(one.scored(number) for number, one in enumerate(file.takes))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: the recording is damaged: {error}") from error
    prompts = replace(file.prompts, new_tokens=max(file.prompts.new_tokens, 1))
    return Recording(file.engine.info, prompts, file.noise, outputs)


def _stored(scored: ScoredOutput) -> dict[str, object]:
    request = scored.request
    return {
        "prompt": request.prompt,
        "max_new_tokens": request.max_new_tokens,
        "tokens": scored.tokens,
        "accepted": scored.accepted,
        "accepted_per_step": scored.acceptance and scored.acceptance.per_step,
        "histogram": scored.acceptance and scored.acceptance.histogram,
        "top_logprobs": list(map(_rounded, scored.rows)),
        "cold_top_logprobs": list(map(_rounded, scored.cold_rows)),
    }


def _rounded(row: Row) -> Row:
    return tuple((token, round(score, 5)) for token, score in row if math.isfinite(score))
