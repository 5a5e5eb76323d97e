"""Which fields of a call a client reads. A field that it never reads cannot have reached the engine."""

from collections.abc import Iterator
from dataclasses import MISSING, fields
from typing import Any

from specparity.engine.requests import PARAMETERS, Output, Request, Sampling, Tokens
from specparity.harness.clients.calls import Call
from specparity.harness.core.features import EngineInfo, Feature

_NESTED = (Request, Sampling)
_OPTIONAL = {"cache", "id", "request.adapter", "request.conversation"}
"""Fields that may go unread: they change no output, or `Call.adapter` replaces them."""
_OF_SAMPLES = {f"request.sampling.{name}" for name, one in PARAMETERS.items() if one.only_when_sampling}


def is_listed(field: str, info: EngineInfo) -> bool:
    """Whether the client says that its engine has what this field asks for."""
    feature = PARAMETERS[field].feature if field in PARAMETERS else {"adapter": Feature.LORA}.get(field)
    return bool(info.options) if field == "options" else feature in info.features


class Reads:
    def __init__(self, call: Call) -> None:
        self._unread = set(_set_fields(call, "")) - _OPTIONAL
        if call.request.sampling.greedy:
            self._unread -= _OF_SAMPLES
        self.call: Call = self._watched(call, "")
        """Stands in for the call, and notes what is read of it."""

    def dropped(self, output: Output, eos_tokens: Tokens) -> list[str]:
        """The unread fields that may have mattered. A field that the output answers anyway, as logprobs, is not one."""
        names = {path.rpartition(".")[2] for path in self._unread}
        if not set(output.tokens[-1:]) & set(eos_tokens):
            names.discard("ignore_eos")
        return sorted(name for name in names if getattr(output, name, None) is None)

    def _watched(self, value: Any, prefix: str) -> Any:
        def read(_: object, name: str) -> Any:
            found = getattr(value, name)
            if isinstance(found, _NESTED):
                return self._watched(found, f"{prefix}{name}.")
            if name == "__dict__" or (callable(found) and name != "__class__"):  # a copy, which we cannot follow
                self._unread -= {path for path in self._unread if path.startswith(prefix)}
            self._unread.discard(prefix + name)
            return found

        return object.__new__(type(type(value).__name__, (type(value),), {"__getattribute__": read}))


def _set_fields(value: Any, prefix: str) -> Iterator[str]:
    for field in fields(value):
        found = getattr(value, field.name)
        if isinstance(found, _NESTED):
            yield from _set_fields(found, f"{prefix}{field.name}.")
        elif field.default is not MISSING and found != field.default:
            yield prefix + field.name
