"""A user's own golden: what one release of an engine answered, stored so that the next can be judged without it."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.harness.baseline.noise import Noise, ScoredOutput
from specparity.harness.clients.calls import Row
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.files import read_text, write_whole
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
    """JSON with one take a line, so that a new recording diffs by request."""
    info = recording.info
    head = {
        "kind": KIND,
        "schema": SCHEMA,
        "engine": {name: getattr(info, name) for name in ("name", "version", "model", "precision", "identity")},
        "noise": asdict(recording.noise),
        "prompts": asdict(recording.prompts),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in head.items()]
    rows = ",\n".join(json.dumps(_stored(scored), separators=(",", ":")) for scored in recording.scored_outputs)
    write_whole(path, "{" + ",\n".join([*lines, f'"takes": [\n{rows}\n]']) + "}\n")


def read_recording(path: Path) -> Recording:
    text = read_text(path, MAX_RECORDING_BYTES)
    try:
        stored = json.loads(text)
        insist(isinstance(stored, dict) and stored.get("kind") == KIND, "`specparity record` did not write this file")
        insist(stored["schema"] == SCHEMA, f"it has schema {stored['schema']!r}, and this release reads {SCHEMA}")
        engine, prompts = stored["engine"], stored["prompts"]
        identity = {name: str(value) for name, value in engine["identity"].items()}
        name, version, model, precision = (str(engine[key]) for key in ("name", "version", "model", "precision"))
        short, long, repetitive, odd = (tuple(map(_ids, _some(prompts[group]))) for group in GROUPS)
        worst, mean, worst_logprob = (_number(stored["noise"][key]) for key in ("worst", "mean", "worst_logprob"))
        return Recording(
            EngineInfo(name, version, model, frozenset(), precision, identity=identity),
            Prompts(short, long, repetitive, odd, max(_count(prompts["new_tokens"]), 1)),
            Noise(worst, mean, worst_logprob, _count(stored["noise"]["positions"])),
            tuple(_scored(number, scored) for number, scored in enumerate(_some(stored["takes"]))),
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path}: the recording is damaged: {type(error).__name__}: {error}") from error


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


def _scored(number: int, stored: dict[str, Any]) -> ScoredOutput:
    request = Request(f"recorded-{number}", _ids(stored["prompt"]), _count(stored["max_new_tokens"]))
    tokens, accepted = _ids(stored["tokens"]), stored["accepted"]
    rows, cold_rows = (tuple(map(_row, stored[key])) for key in ("top_logprobs", "cold_top_logprobs"))
    for count in (len(rows), len(cold_rows)):
        insist(count == len(tokens), f"take {number} has {len(tokens)} tokens and {count} rows of logprobs")
    finer = (stored.get(key) for key in ("accepted_per_step", "histogram"))
    per_step, histogram = (None if counts is None else tuple(map(_count, counts)) for counts in finer)
    acceptance = None if accepted is None else Acceptance(_count(accepted), None, per_step, histogram)
    return ScoredOutput(request, tokens, rows, acceptance, cold_rows)


def _row(values: Any) -> Row:
    return tuple((_count(token), _number(score)) for token, score in _some(values))


def _some(values: Any) -> list[Any]:
    insist(isinstance(values, list) and values, "the recording is damaged: a list is missing or empty")
    return list(values)


def _ids(values: Any) -> Tokens:
    return tuple(map(_count, _some(values)))


def _count(value: Any) -> int:
    insist(_number(value) == int(value) and 0 <= value < 1 << 32, f"the recording is damaged: {value} is no count")
    return int(value)


def _number(value: Any) -> float:
    valid = type(value) in (int, float) and math.isfinite(value)
    insist(valid, f"the recording is damaged: {str(value)[:40]!r} is not a number")
    return float(value)
