"""A prompt as its author wrote it, and what turns it into token ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """`tool_calls`, `tool_call_id` and `name`, as chat templates take them: a call's arguments are an object."""


@dataclass(frozen=True)
class Chat:
    """Turns up to the one that the model is to answer."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    """The functions that the model may call, as in OpenAI's API. A chat template takes them as `tools`."""

    def as_json(self) -> list[dict[str, Any]]:
        return [{"role": message.role, "content": message.content, **message.extra} for message in self.messages]


class Tokenizer(Protocol):
    def encode(self, text: str) -> Tokens:
        """As the model expects a prompt: with its BOS, if it uses one."""

    def encode_chat(self, chat: Chat) -> Tokens:
        """Through the model's own template, ending where the answer begins. Raises `InputError` without one."""

    def decode(self, tokens: Tokens) -> str:
        """Without special tokens."""


@dataclass(frozen=True)
class Prompt:
    content: str | Chat | Tokens
    place: str = "built-in prompt"
    """Where it was read, for messages."""
    problem: str = ""
    """Why a row of a file is no prompt. Such a row is kept so that it can be counted."""

    def encode(self, tokenizer: Tokenizer | None) -> Tokens:
        """Token ids need no tokenizer."""
        insist(not self.problem, f"{self.place}: {self.problem}")
        if isinstance(self.content, tuple):
            return self.content
        if tokenizer is None:
            raise InputError(f'{self.place}: the model has no tokenizer, so give token ids: {{"input_ids": [5, 9]}}')
        try:
            content = self.content
            tokens = tokenizer.encode(content) if isinstance(content, str) else tokenizer.encode_chat(content)
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from error
        insist(tokens, f"{self.place}: the prompt has no tokens")
        return tokens


@dataclass(frozen=True)
class Prompts:
    """Token ids for the subject's model. No group is empty, and a workload takes as many as there are."""

    short: tuple[Tokens, ...]
    long: tuple[Tokens, ...]
    """More than 32 tokens each."""
    repetitive: tuple[Tokens, ...]
    """Prompts whose continuation every drafter of this subject often gets right."""
    odd: tuple[Tokens, ...]
    """Legal but unusual: one token, special tokens inside, pieces of characters."""
    new_tokens: int
    """How many tokens a request can afford."""
    revealing: tuple[Tokens, ...] = ()
    """Prompts that were chosen for their long accepted runs, and for how many faults change their counts."""
