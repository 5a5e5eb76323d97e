"""Prompts as their author wrote them, the `Tokenizer` that encodes them, and the groups that workloads draw from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens


@dataclass(frozen=True)
class Message:
    """One turn of a `Chat`."""

    role: str
    """Such as `system`, `user`, `assistant` or `tool`."""
    content: str
    """Its text."""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """`tool_calls`, `tool_call_id` and `name`, as chat templates take them: a call's arguments are an object."""


@dataclass(frozen=True)
class Chat:
    """A chat prompt: its turns up to the one that the model is to answer."""

    messages: tuple[Message, ...]
    """Each has a `role` and a `content`."""
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    """The functions that the model may call, as in OpenAI's API. A chat template takes them as `tools`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", tuple(self.messages))

    def as_json(self) -> list[dict[str, Any]]:
        """The messages as OpenAI's API and transformers' `apply_chat_template` take them."""
        return [{"role": message.role, "content": message.content, **message.extra} for message in self.messages]


class Tokenizer(Protocol):
    """What `Client.tokenizer` returns. Any object with these methods will do."""

    def encode(self, text: str) -> Tokens:
        """The token ids of a prompt, with the model's BOS if it uses one."""

    def encode_chat(self, chat: Chat) -> Tokens:
        """The ids of the chat through the model's template, up to the answer. Only chats in `--prompts` need it."""

    def decode(self, tokens: Tokens) -> str:
        """The text of these tokens, without special tokens."""


@dataclass(frozen=True)
class Prompt:
    content: str | Chat | Tokens
    place: str = "built-in prompt"
    """Where it was read, for messages."""
    problem: str = ""
    """Why a row of a file is no prompt. Such a row is kept so that it can be counted."""

    def encode(self, tokenizer: Tokenizer | None) -> Tokens:
        """The prompt's token ids. One that is given as ids needs no tokenizer."""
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
    """`workloads.prompts`: token ids that suit the model being judged, in groups. Their numbers vary."""

    short: tuple[Tokens, ...]
    """Prompts of up to 32 tokens. This and the next three groups are never empty."""
    long: tuple[Tokens, ...]
    """Prompts of more than 32 tokens."""
    repetitive: tuple[Tokens, ...]
    """Prompts whose continuation any drafter often gets right. Include one, so that drafts are accepted."""
    odd: tuple[Tokens, ...]
    """Legal but unusual: one token, special tokens inside, pieces of characters."""
    new_tokens: int
    """The usual length of an output, of which `workloads.request` takes a share."""
    revealing: tuple[Tokens, ...] = ()
    """On the bundled models: prompts with long accepted runs, whose counts the most drafting faults change."""
