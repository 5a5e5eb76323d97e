"""A failing request in words: its prompt, both outputs around the difference, and its settings."""

from collections.abc import Callable, Iterator
from dataclasses import fields

from specparity.engine.requests import Request, Tokens
from specparity.harness.checks.numbers import first_difference

PROMPT_TOKENS, BEFORE, AFTER = 64, 16, 8
"""How many tokens are shown: of the prompt's end, and on each side of the difference."""


def _settings(request: Request) -> Iterator[str]:
    for record in (request, request.sampling):
        for field in fields(record):
            value = getattr(record, field.name)
            if value != field.default and field.name not in ("id", "prompt", "sampling"):
                yield "a constraint" if field.name == "constraint" else f"{field.name}={value!r}"


def context(request: Request, output: Tokens, expected: Tokens, decode: Callable[[Tokens], str]) -> str:
    """`expected` is empty where the tokens are not what is wrong."""

    def text(tokens: Tokens, start: int, end: int) -> str:
        shown = repr(decode(tokens[max(start, 0) : end]))
        return f"{'...' if start > 0 else ''}{shown}{'...' if end < len(tokens) else ''}"

    at = first_difference(expected, output) if expected else BEFORE
    lines = {
        "prompt": text(request.prompt, len(request.prompt) - PROMPT_TOKENS, len(request.prompt)),
        "right": text(expected, at - BEFORE, at + AFTER) if expected else None,
        "output": text(output, at - BEFORE, at + AFTER),
        "settings": ", ".join(_settings(request)),
    }
    return "\n".join(f"{name + ':':<10}{line}" for name, line in lines.items() if line)
