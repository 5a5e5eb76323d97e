"""Sort text prompts into the groups that workloads draw from."""

from collections.abc import Iterable
from pathlib import Path

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts import builtin
from specparity.harness.prompts.files import read_prompts
from specparity.harness.prompts.records import Tokenizer
from specparity.harness.subject import Prompts

SHORT_TOKENS = 32
MAX_PROMPT_TOKENS = 1 << 20
PROMPTS_READ = 256
"""How far into a file to look for prompts of both lengths."""


def text_prompts(
    tokenizer: Tokenizer,
    path: Path | None,
    new_tokens: int,
    *,
    count: int = 4,
    eos_tokens: Tokens = (),
    vocab_size: int | None = None,
    context: int | None = None,
) -> Prompts:
    """Up to `count` prompts a group. A file supplies the short and the long ones; built-in ones fill an empty group."""
    room = (context or MAX_PROMPT_TOKENS) - new_tokens
    own = () if path is None else _from_file(tokenizer, path, vocab_size, room)
    ours = [tokens for tokens in map(tokenizer.encode, (*builtin.SHORT, *builtin.LONG)) if tokens]
    repetitive = [tokenizer.encode(text)[-room:] for text in builtin.REPETITIVE]
    insist(room > SHORT_TOKENS, f"a context of {context} tokens is too small: {SHORT_TOKENS + new_tokens + 1} needed")
    # A byte-level vocabulary makes every text long.
    short = _short(own) or _short(ours) or [tokens[:SHORT_TOKENS] for tokens in ours]
    long = _long(own) or [tokens[:room] for tokens in _long(ours)]
    odd = _odd(tokenizer, repetitive[0], eos_tokens)
    return Prompts(_first(short, count), _first(long, count), _first(repetitive, count), odd, new_tokens)


def _from_file(tokenizer: Tokenizer, path: Path, vocab_size: int | None, room: int) -> list[Tokens]:
    encoded = []
    prompts = read_prompts(path)[:PROMPTS_READ]
    for prompt in prompts:
        tokens = prompt.encode(tokenizer)
        known = vocab_size is None or max(tokens) < vocab_size
        insist(known, f"{prompt.place}: token {max(tokens)} is outside the model's vocabulary of {vocab_size}")
        insist(len(tokens) <= room, f"{prompt.place}: the prompt has {len(tokens)} tokens, and only {room} fit")
        encoded.append(tokens)
    return encoded


def _odd(tokenizer: Tokenizer, loop: Tokens, eos_tokens: Tokens) -> tuple[Tokens, ...]:
    # Ending on the tokens that came before an EOS makes a lookup drafter copy that EOS and what follows it.
    passages = (*loop[:6], *eos_tokens[:1]) * 3
    prompts = (
        tokenizer.encode("The")[-1:],
        (*passages, *loop[:4]),
        tokenizer.encode(builtin.RARE_CHARACTERS)[:-1],
        tokenizer.encode(builtin.WHITE_SPACE),
        passages,
    )
    return tuple(dict.fromkeys(filter(None, prompts)))


def _short(prompts: Iterable[Tokens]) -> list[Tokens]:
    return [tokens for tokens in prompts if len(tokens) <= SHORT_TOKENS]


def _long(prompts: Iterable[Tokens]) -> list[Tokens]:
    return [tokens for tokens in prompts if len(tokens) > SHORT_TOKENS]


def _first(prompts: Iterable[Tokens], count: int) -> tuple[Tokens, ...]:
    return tuple(dict.fromkeys(prompts))[:count]
