"""The prompts of a file that a model can take, and an account of the others."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from specparity.engine.errors import InputError
from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Chat, Prompt, Tokenizer


@dataclass(frozen=True)
class Usable:
    prompts: tuple[Prompt, ...]
    tokens: tuple[Tokens, ...]
    rows: int
    """How many the file holds."""
    problems: tuple[str, ...]
    """The place and the cause, for each row that cannot be used."""
    without_tools: tuple[str, ...]
    """The places of chats that are used although their tools change no token."""

    def left_out(self, spare: int = 0, reason: str = "") -> str:
        """`spare` counts the rows that are left out for the caller's own `reason`."""
        parts = [f"{len(self.problems) + spare:,} of {self.rows:,}"]
        if self.problems:
            parts.append(f"{len(self.problems):,} cannot be used (first: {self.problems[0]})")
        if spare:
            parts.append(f"{spare:,} {reason}")
        if places := self.without_tools:
            parts.append(f"the chat template ignores the tools of {len(places):,} (first: {places[0]})")
        return "; ".join(parts)


def usable(
    rows: Sequence[Prompt],
    tokenizer: Tokenizer | None,
    check: Callable[[Prompt, Tokens], None],
    most: int | None = None,
) -> Usable:
    """Encodes up to `most` rows. `check` raises `InputError` to leave one out, and none being left is refused."""
    prompts: list[Prompt] = []
    encoded, problems, without_tools, tried = [], [], [], 0
    for prompt in rows:
        if tried == most and not prompt.problem:
            continue
        tried += not prompt.problem
        try:
            tokens = prompt.encode(tokenizer)
            check(prompt, tokens)
        except InputError as error:
            problems.append(str(error))
            continue
        prompts.append(prompt)
        encoded.append(tokens)
        if _ignores_tools(tokenizer, prompt, tokens):
            without_tools.append(prompt.place)
    if not prompts:
        raise InputError(problems[0])
    return Usable(tuple(prompts), tuple(encoded), len(rows), tuple(problems), tuple(without_tools))


def _ignores_tools(tokenizer: Tokenizer | None, prompt: Prompt, tokens: Tokens) -> bool:
    if isinstance(chat := prompt.content, Chat) and chat.tools:
        with contextlib.suppress(InputError):  # A template that needs the tools does not ignore them.
            return replace(prompt, content=Chat(chat.messages)).encode(tokenizer) == tokens
    return False
