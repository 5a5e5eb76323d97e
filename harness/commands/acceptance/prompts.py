"""A user's prompts as token ids, through the target's chat template."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from specparity.engine.requests import Tokens
from specparity.harness.prompts import BUILTIN, Chat, FolderTokenizer, Message, Prompt, read_prompts
from specparity.harness.prompts.groups import usable
from specparity.harness.prompts.tokenizer import has_tokenizer


@dataclass(frozen=True)
class Encoded:
    prompts: tuple[Tokens, ...]
    places: tuple[str, ...]
    templated: int
    note: str
    """What became of the chat template, and of the prompts that were left out."""


def encode_prompts(
    target: Path, path: Path | None, chat_template: bool, check: Callable[[Prompt, Tokens], None] = lambda *_: None
) -> Encoded:
    """With `chat_template`, a text is a user's turn. A chat always goes through the template, and ids never do.

    `check` raises `InputError` for a prompt that the target cannot take.
    """
    prompts = read_prompts(path) if path else tuple(map(Prompt, BUILTIN))
    only_ids = all(isinstance(prompt.content, tuple) or prompt.problem for prompt in prompts)
    tokenizer = None if only_ids or not has_tokenizer(target) else FolderTokenizer(target)
    has_template = tokenizer is not None and tokenizer.chat_template is not None
    if chat_template and has_template:
        prompts = tuple(map(_as_chat, prompts))
    kept = usable(prompts, tokenizer, check)
    templated = sum(isinstance(prompt.content, Chat) for prompt in kept.prompts)
    if templated:
        note = f"the target's chat template was applied to {templated}"
    elif only_ids:
        note = "token ids, so no chat template was applied"
    else:
        note = "the chat template was turned off" if has_template else "the target has no chat template"
    if kept.problems or kept.without_tools:
        note += f"; left out: {kept.left_out()}"
    return Encoded(kept.tokens, tuple(prompt.place for prompt in kept.prompts), templated, note)


def _as_chat(prompt: Prompt) -> Prompt:
    if isinstance(prompt.content, str):
        return replace(prompt, content=Chat((Message("user", prompt.content),)))
    return prompt
