"""The list of goldens, their file format, and reading them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import Request, Tokens
from specparity.engine.settings import DRAFTERS, TARGETS, Settings
from specparity.harness.core.checkpoints import GOLDEN, models_hash

if TYPE_CHECKING:
    from specparity.engine.trace import Array

SCHEMA = 1
SNAPSHOTS = GOLDEN / "snapshots"
DIGITS = 3
PRECISION = 10.0**-DIGITS
UPDATE = "./run golden"
RELEASED_MODELS = (*TARGETS, *(name for name in DRAFTERS if name != "ngram"), "lora_a", "lora_b", "lora_repeat")
"""What the key `models` is a hash of. It counts only in a golden without `used_models`, as release 0.1.0 wrote them."""

_EAGLE = tuple(Settings(topk=topk) for topk in (1, 2, 4, 8))
_TWO_DRAFTERS = (Settings(topk=4), Settings(drafter="draft_model", topk=4))
SPECULATIONS: dict[str, tuple[Settings, ...]] = {
    "short": (*_EAGLE, _TWO_DRAFTERS[1]),
    "long": _EAGLE,
    "concurrent": _EAGLE,
    "tide": _TWO_DRAFTERS,
    "toggle": _TWO_DRAFTERS,
    "swap": _TWO_DRAFTERS[:1],
    "repeat": _TWO_DRAFTERS,
    "fork": _TWO_DRAFTERS,
    "evict_target": _TWO_DRAFTERS,
    "evict_draft": _TWO_DRAFTERS,
    "mixed": (),
}
"""For each workload, the drafters and trees whose accepted paths and draft KV are stored."""
GOLDENS = (*(f"{workload}-dense" for workload in SPECULATIONS), *(f"mixed-{target}" for target in TARGETS[1:]))
"""The names of the stored goldens, each `WORKLOAD-TARGET`."""


def label(settings: Settings) -> str:
    shape = settings.shape
    return f"{settings.drafter} {shape.num_steps} steps, topk {shape.topk}, {shape.num_draft_tokens} nodes"


def serialize(golden: dict[str, Any]) -> str:
    """JSON with each list of numbers on one line, which diffs well."""
    text = json.dumps(golden, indent=1)
    return re.sub(r"\[[-\d.e,\s]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"


def nearly_equal(one: Any, other: Any) -> bool:
    """Equal, but for the last stored digit of a number."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(nearly_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(nearly_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) < 1.5 * PRECISION
    return bool(one == other)


def unusable(name: str, cause: str) -> AssertionError:
    """The error for a missing or stale golden. It fails the case, but does not blame the engine."""
    return AssertionError(f"the golden {name}.json {cause}; `{UPDATE}` writes it from the oracle")


def load(name: str) -> dict[str, Any]:
    try:
        golden: dict[str, Any] = json.loads((SNAPSHOTS / f"{name}.json").read_bytes())
    except FileNotFoundError:
        raise unusable(name, "is missing") from None
    except (OSError, ValueError) as error:
        raise unusable(name, f"cannot be read ({error})") from None
    if not isinstance(golden, dict) or golden.get("schema") != SCHEMA:
        raise unusable(name, f"is not of schema {SCHEMA}")
    if isinstance(used := golden.get("used_models"), dict) and used:
        if changed := [model for model, stored in used.items() if stored != models_hash(model)]:
            raise unusable(name, f"was written for other models: {', '.join(changed)} changed")
    elif golden.get("models") != models_hash(*RELEASED_MODELS):
        raise unusable(name, "was written for other models")
    return golden


def request_digest(request: Request, adapter: str | None) -> str:
    """A hash of what the output depends on, so that a changed workload is not taken for a wrong engine."""
    question = request.prompt, request.max_new_tokens, request.ignore_eos, adapter
    return hashlib.sha256(repr(question).encode()).hexdigest()[:12]


def paths_text(paths: Iterable[Tokens]) -> str:
    """Each step's accepted drafts, as in `5 7 | - | 9`."""
    return " | ".join(" ".join(map(str, path)) or "-" for path in paths)


def kv_summary(kv: Array) -> Array:
    """One number for each layer's keys and one for its values: a fixed projection, to which every position adds."""
    rows = kv.reshape(2 * len(kv), -1).astype(float)
    weights = np.sin(np.arange(rows.shape[1], dtype=float) ** 2)
    summary: Array = rows @ (weights / np.linalg.norm(weights))
    return summary
