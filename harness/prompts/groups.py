"""Sorts text prompts into the groups that workloads draw from, and accounts for those that it leaves out."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts import builtin
from specparity.harness.prompts.files import read_prompts
from specparity.harness.prompts.records import Chat, Prompt, Prompts, Tokenizer

SHORT_TOKENS = 32
MAX_PROMPT_TOKENS = 1 << 20
PROMPTS_READ = 256
"""How far into a file to look for prompts of both lengths."""


@dataclass(frozen=True)
class Usable:
    prompts: tuple[Prompt, ...]
    tokens: tuple[Tokens, ...]
    rows: int
    """How many rows the file holds."""
    problems: tuple[str, ...]
    """The place and the cause, for each row that cannot be used."""
    without_tools: tuple[str, ...]
    """The places of chats that are used although their tools change no token."""

    def left_out(self, spare: int = 0, reason: str = "") -> str:
        """A line on the rows that were left out. `spare` more were left out for the caller's own `reason`."""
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


@dataclass(frozen=True)
class TextPrompts(Prompts):
    left_out: str = ""
    """How many of the user's prompts were left out, and why. Empty without a file."""


def text_prompts(
    tokenizer: Tokenizer,
    path: Path | None,
    new_tokens: int,
    *,
    count: int = 4,
    seed: int = 0,
    eos_tokens: Tokens = (),
    vocab_size: int | None = None,
    context: int | None = None,
    text_only: bool = False,
) -> TextPrompts:
    """Up to `count` prompts a group, from the `seed`th on.

    A file supplies the short and the long ones, and built-in prompts fill a group that it leaves empty.
    `text_only` is for an engine that is given text, and so cannot show special tokens or pieces of characters.
    """
    room = (context or MAX_PROMPT_TOKENS) - new_tokens
    insist(room > SHORT_TOKENS, f"a context of {context} tokens is too small: {SHORT_TOKENS + new_tokens + 1} needed")
    file = None if path is None else _from_file(tokenizer, path, vocab_size, room, text_only)
    own = file.tokens if file else ()

    def encoded(*texts: str) -> list[Tokens]:
        """A text in a script that the vocabulary lacks may have no tokens."""
        return list(filter(None, (tokenizer.encode(text)[-room:] for text in texts if text.isascii() or not text_only)))

    ours, repetitive = encoded(*builtin.SHORT, *builtin.LONG), encoded(*builtin.REPETITIVE)
    # A byte-level vocabulary makes every text long.
    short = _short(own) or _short(ours) or [tokens[:SHORT_TOKENS] for tokens in ours]
    long = _long(own) or _long(ours)
    odd = _odd(tokenizer, () if text_only else eos_tokens, [tokens[:-1] for tokens in encoded(builtin.RARE_CHARACTERS)])
    # Workloads count on the first repetitive prompt for their evidence of drafting, so no seed replaces it.
    repeating = (repetitive[0], *_few(repetitive[1:], count - 1, seed))
    taken = _few(short, count, seed), _few(long, count, seed)
    spare = file.rows - len(file.problems) - sum(tokens in taken[0] + taken[1] for tokens in own) if file else 0
    reason = f"beyond the {count} short and {count} long that this run takes from the first {PROMPTS_READ}"
    return TextPrompts(*taken, repeating, odd, new_tokens, left_out=file.left_out(spare, reason) if file else "")


def _from_file(tokenizer: Tokenizer, path: Path, vocab_size: int | None, room: int, text_only: bool) -> Usable:
    def check(prompt: Prompt, tokens: Tokens) -> None:
        sendable = not (text_only and isinstance(prompt.content, tuple))
        insist(sendable, f"{prompt.place}: token ids cannot be sent as text; pass --model with a server that takes ids")
        known = vocab_size is None or max(tokens) < vocab_size
        insist(known, f"{prompt.place}: token {max(tokens)} is outside the model's vocabulary of {vocab_size}")
        insist(len(tokens) <= room, f"{prompt.place}: the prompt has {len(tokens)} tokens, and only {room} fit")

    return usable(read_prompts(path), tokenizer, check, PROMPTS_READ)


def _odd(tokenizer: Tokenizer, eos_tokens: Tokens, broken_characters: list[Tokens]) -> tuple[Tokens, ...]:
    # After a passage that has once ended in an EOS, a drafter proposes that EOS and the tokens beyond it.
    passage = tokenizer.encode(builtin.ENDING)
    ended = (*passage, *eos_tokens[:1])
    prompts = (
        tokenizer.encode("The")[-1:],
        ended + passage[:-2],
        *broken_characters,
        tokenizer.encode(builtin.WHITE_SPACE),
        ended,
    )
    return tuple(dict.fromkeys(filter(None, prompts)))


def _short(prompts: Iterable[Tokens]) -> list[Tokens]:
    return [tokens for tokens in prompts if len(tokens) <= SHORT_TOKENS]


def _long(prompts: Iterable[Tokens]) -> list[Tokens]:
    return [tokens for tokens in prompts if len(tokens) > SHORT_TOKENS]


def _few(prompts: Iterable[Tokens], count: int, seed: int) -> tuple[Tokens, ...]:
    distinct = tuple(dict.fromkeys(prompts))
    start = seed % len(distinct)
    return (distinct[start:] + distinct[:start])[:count]
