"""The request parameters that an engine takes as they are, under its own name for each."""

import json
from typing import Any

from specparity.engine.requests import Request, Sampling, parameters_set

_SAME = dict.fromkeys(("openai", "sglang", "llamacpp"), "")
_NAMES: dict[str, dict[str, str]] = {
    "repetition_penalty": _SAME | {"llamacpp": "repeat_penalty", "transformers": ""},
    "frequency_penalty": _SAME,
    "presence_penalty": _SAME,
    "stop_strings": dict.fromkeys(_SAME, "stop") | {"transformers": ""},
    "stop_tokens": dict.fromkeys(("openai", "sglang"), "stop_token_ids"),
}
"""Each parameter's name in each wire format; "" is our own name. A case that sets an unlisted one cannot pass."""


def passed_on(request: Request, wire: str) -> dict[str, Any]:
    """The parameters that the request sets, and then the engine's own options, as fields of a JSON body."""
    fields = {}
    for name, value in parameters_set(request, [name for name in _NAMES if wire in _NAMES[name]]).items():
        is_float = isinstance(getattr(Sampling, name, None), float)
        fields[_NAMES[name][wire] or name] = (
            float(value) if is_float else list(value) if type(value) is tuple else value
        )
    return fields | {name: json.loads(value) for name, value in request.options}
