"""Users' JSON and TOML as dataclasses. pydantic checks them, and its first complaint becomes one line."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from specparity.engine.errors import InputError, insist

T = TypeVar("T")
_WANTED = {
    **dict.fromkeys(("float_type", "finite_number"), "a finite number"),
    **dict.fromkeys(("dict_type", "dataclass_type"), "a table of keys and values"),
    "bool_type": "true or false",
    "int_type": "a whole number",
    "string_type": "text",
    "tuple_type": "a list",
}


def validated(kind: type[T], value: Any, place: str = "", *, extra_keys: bool = False) -> T:
    """`value` as the dataclass `kind`. `place` says in an error where it stands. The error never repeats the value."""
    from pydantic import ValidationError

    # Editors and data tools write 4 as 4.0.
    whole = json.loads(json.dumps([value], default=str), parse_float=_whole_if_possible)
    text = json.dumps(whole, ensure_ascii=False).encode(errors="replace")  # pydantic refuses a lone surrogate.
    try:
        (result,) = _checker(cast(Any, kind), extra_keys).validate_json(text)
    except ValidationError as errors:
        first = min(errors.errors(), key=lambda error: error["type"] != "unexpected_keyword_argument")
        raise InputError(_complaint(kind, first, place)) from None
    return result  # type: ignore[no-any-return]


def check_schema(stored: Any, schema: int) -> None:
    """Refuses another schema. Call it before `validated`, because a later schema may have other keys."""
    found = stored.get("schema", schema) if isinstance(stored, dict) else schema
    insist(found == schema, f"it has schema {found!r:.40}, and this release reads schema {schema}")


def check_counts(what: str, numbers: Iterable[int]) -> None:
    insist(all(0 <= number < 1 << 32 for number in numbers), f"{what} must lie from 0 to {(1 << 32) - 1}")


@cache
def _checker(kind: Any, extra_keys: bool) -> Any:
    """A validator for `tuple[kind]`: pydantic takes no configuration for a plain dataclass, but passes a tuple's on."""
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore" if extra_keys else "forbid")
    return TypeAdapter(tuple[kind], config=config)


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 1 << 64 else number


def _complaint(kind: Any, error: Any, place: str) -> str:
    path, name = error["loc"][1:], error["type"]

    def spelled(parts: Sequence[Any]) -> str:
        return (place + "".join(f"[{part}]" if isinstance(part, int) else f".{part:.40}" for part in parts)).lstrip(".")

    if name == "unexpected_keyword_argument":
        for part in path[:-1]:
            kind = _member(kind, part)
        keys = list(get_type_hints(kind))
        close = get_close_matches(path[-1][:40].lower(), keys, 1)
        advice = f"did you mean {close[0]}?" if close else f"known keys: {', '.join(keys)}"
        return f"unknown key {spelled(path)!r}; {advice}"
    if name == "value_error":  # A record's own `__post_init__` has refused it.
        return ": ".join(filter(None, (spelled(path), str(error["ctx"]["error"]))))
    wanted = f"must be {_WANTED[name]}" if name in _WANTED else error["msg"].replace("Input should", "must")
    return f"{spelled(path) or 'it'} {'is missing' if name == 'missing' else wanted}"


def _member(kind: Any, key: str | int) -> Any:
    """The type of a dataclass's field or of a tuple's item, without its `| None`."""
    member = get_type_hints(kind)[key] if isinstance(key, str) else get_args(kind)[0 if ... in get_args(kind) else key]
    return get_args(member)[0] if get_origin(member) is UnionType else member


def unvalidated(kind: Any, value: Any) -> Any:
    """As `validated`, for the files that ship with specparity. The bundled suites thus run without pydantic."""
    if isinstance(value, dict):
        return kind(**{name: unvalidated(_member(kind, name), one) for name, one in value.items()})
    if isinstance(value, list):
        return tuple(unvalidated(_member(kind, index), one) for index, one in enumerate(value))
    return value


def without_defaults(value: Any) -> Any:
    """A dataclass as JSON data, without the fields that are at their default."""
    if is_dataclass(value):
        values = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: without_defaults(one) for field, one in values if one != field.default}
    return list(map(without_defaults, value)) if isinstance(value, tuple) else value
