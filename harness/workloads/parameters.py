"""The generation parameters of today's servers, each with values to try. Most are spelled alike in all engines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from specparity.engine.requests import PARAMETERS, Tokens
from specparity.harness.core.features import EngineInfo, Feature

Fields = dict[str, Any]
NARROWED: Fields = {"temperature": 1, "top_p": 1e-6}
"""Takes the sampler's path, and leaves it only the best token."""
NARROWING = ("top_k", "top_p", "min_p", "top_n_sigma")
LATER = 5
"""A position that drafts reach."""


@dataclass(frozen=True)
class Free:
    """The greedy answer without any parameter, at which the values are aimed."""

    tokens: Tokens
    decode: Callable[[Tokens], str]

    @property
    def aims(self) -> Tokens:
        """Its first token, and a later one that differs from all before it if there is one."""
        new = (token for index, token in enumerate(self.tokens) if index >= 2 and token not in self.tokens[:index])
        return self.tokens[0], max(
            new, key=lambda token: -abs(self.tokens.index(token) - LATER), default=self.tokens[-1]
        )

    @property
    def words(self) -> list[str]:
        return [word for word in (self.decode((token,)) for token in self.aims) if word.strip()]


def _each(name: str, *values: Any, **others: Any) -> Callable[[Free], list[Fields]]:
    return lambda _: [{name: value, **others} for value in values]


def _cut(name: str, narrowest: Any, widest: Any) -> Callable[[Free], list[Fields]]:
    """At its narrowest a cut leaves the best token alone. At its widest it must not disturb another cut."""
    return lambda _: [{"temperature": 1, name: narrowest}, {**NARROWED, name: widest}]


def _with_stop(name: str) -> Callable[[Free], list[Fields]]:
    return lambda free: [{name: True, "stop": [word]} for word in free.words]


TRIES: dict[str, Callable[[Free], list[Fields]]] = {
    "temperature": lambda _: [NARROWED | {"temperature": value} for value in (None, 1e-3, 2)],
    "top_k": _cut("top_k", 1, 100),
    "top_p": lambda _: [NARROWED, {"temperature": 1, "top_p": 1, "top_k": 1}],
    "min_p": _cut("min_p", 1, 0),
    "top_n_sigma": _cut("top_n_sigma", 1e-6, -1),
    "seed": _each("seed", 0, 2**31 - 1),
    "max_tokens": lambda free: [
        *({"max_tokens": count} for count in (1, 2, LATER)),
        *({"max_tokens": None, "stop": [word]} for word in free.words[:1]),
    ],
    "stop": lambda free: [{"stop": [word]} for word in free.words] + [{"stop": []}],
    "stop_token_ids": lambda free: [{"stop_token_ids": [token]} for token in free.aims],
    "stop_regex": _each("stop_regex", [r"\w\s\w+\s"]),
    "include_stop_str_in_output": _with_stop("include_stop_str_in_output"),
    "no_stop_trim": _with_stop("no_stop_trim"),
    "min_tokens": lambda free: [
        {"min_tokens": count, "stop_token_ids": [token]} for token in free.aims for count in (1, 2 * LATER)
    ],
    "logit_bias": lambda free: [
        *({"logit_bias": {str(token): -100}} for token in free.aims),
        {"logit_bias": {str(free.aims[1]): 100}},
    ],
    "bad_words": lambda free: (
        [{"bad_words": [word.strip()]} for word in free.words]
        + [{"bad_words": [free.decode(free.tokens[LATER - 2 : LATER + 1]).strip() or "a"]}]
    ),
    "allowed_token_ids": lambda free: [{"allowed_token_ids": sorted({*free.tokens} - {token})} for token in free.aims],
    "repetition_detection": _each("repetition_detection", {"max_pattern_size": 8, "min_count": 2}),
    "ignore_eos": _each("ignore_eos", True, False),
    "echo": _each("echo", True),
    "skip_special_tokens": _each("skip_special_tokens", False),
    "spaces_between_special_tokens": _each("spaces_between_special_tokens", False, skip_special_tokens=False),
    "add_special_tokens": _each("add_special_tokens", False),
    "truncate_prompt_tokens": _each("truncate_prompt_tokens", 2, LATER, -1),
}
"""None of them scales a logit, so the baseline's own logprobs tell a near-tie from a bug. Penalties have own cases."""
OF_OPENAI = ("temperature", "top_p", "seed", "max_tokens", "stop")
"""What a server without a schema is tried on."""
_IN_OTHER_CASES = frozenset(
    (
        *("model", "prompt", "messages", "max_completion_tokens", "max_new_tokens", "n_predict", "do_sample"),
        *("eos_token_id", "repeat_penalty", "stream", "stream_options", "n", "top_logprobs", "n_probs", "tools"),
        *("tool_choice", "response_format", "structured_outputs", "regex", "grammar", "cache_salt", "request_id"),
        *("rid", "lora", "lora_path", "samplers", "return_token_ids", "return_tokens_as_token_ids"),
    )
)


def variants(name: str, free: Free, sampled: bool) -> Iterator[Fields]:
    """The tries that sample by themselves, and the others narrowed; or else the greedy ones."""
    for fields in TRIES[name](free):
        if "temperature" not in fields:
            yield NARROWED | fields if sampled else fields
        elif sampled:
            yield fields
        elif name != "temperature":
            yield fields | {"temperature": 0}


def uncovered(info: EngineInfo) -> list[str]:
    covered = {*_IN_OTHER_CASES, *PARAMETERS, *info.options, *(TRIES if Feature.ROUTES in info.features else ())}
    return [name for name in info.parameters if name not in covered]
