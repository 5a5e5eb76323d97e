"""The engine's plain records to and from JSON, led by their annotations, so that a new field needs no code here."""

import json
import math
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from specparity.engine.errors import InputError, insist

_WORDS = {int: "a whole number of up to 64 bits", float: "a finite number", str: "a string", bool: "true or false"}


def to_json(value: Any) -> Any:
    """Fields at their default are left out."""
    if is_dataclass(value):
        values = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: to_json(one) for field, one in values if one != field.default}
    return list(map(to_json, value)) if isinstance(value, tuple) else value


def _wrong(place: str, value: Any, wanted: str) -> InputError:
    return InputError(f"{place} must be {wanted}, not {json.dumps(value, ensure_ascii=False)[:40]}")


def known(name: str, names: list[str], place: str) -> None:
    if name not in names:
        close = get_close_matches(name[:40], names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(names)}"
        raise InputError(f"{place} has the unknown key {name[:40]!r}; {hint}")


def _record(kind: Any, value: Any, place: str) -> Any:
    if not isinstance(value, dict):
        raise _wrong(place, value, "an object")
    hints = get_type_hints(kind)
    for name in value:
        known(name, list(hints), place)
    for field in fields(kind):
        insist(field.name in value or field.default is not MISSING, f"{place} lacks {field.name!r}")
    return kind(**{name: from_json(hints[name], one, f"{place}.{name}") for name, one in value.items()})


def _tuple(kinds: tuple[Any, ...], value: Any, place: str) -> tuple[Any, ...]:
    any_length = kinds[-1] is ...
    if not isinstance(value, list) or not (any_length or len(value) == len(kinds)):
        raise _wrong(place, value, "a list" if any_length else f"a list of {len(kinds)}")
    return tuple(from_json(kinds[0 if any_length else n], one, f"{place}[{n}]") for n, one in enumerate(value))


def _scalar(kind: type, value: Any, place: str) -> Any:
    if kind in (int, float) and type(value) in (int, float):
        number = abs(value) < 1 << 64 if kind is int or type(value) is int else math.isfinite(value)
        if number and (kind is float or value == int(value)):
            return kind(value)
    elif type(value) is kind:
        return value
    raise _wrong(place, value, _WORDS[kind])


def from_json(kind: Any, value: Any, place: str) -> Any:
    """`place` says in an error where the value stands."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (present,) = (one for one in arguments if one is not NoneType)
        return None if value is None else from_json(present, value, place)
    if origin is Literal:
        if value not in arguments:
            raise _wrong(place, value, f"one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        return _tuple(arguments, value, place)
    return _record(kind, value, place) if is_dataclass(kind) else _scalar(kind, value, place)
