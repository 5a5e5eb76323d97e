"""A request as a user's program sends it to a server's OpenAI routes, in text, and the answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specparity.engine.errors import insist
from specparity.engine.requests import Acceptance
from specparity.harness.prompts import Chat

Listing = tuple[str, float | None, list[tuple[str, float]]]
"""A token's text, its logprob, and the likeliest tokens in its place."""


@dataclass(frozen=True)
class Query:
    """One call of `/v1/completions` or `/v1/chat/completions`. The `ask` fixture sends it to both servers."""

    prompt: str | Chat
    """A chat goes to the chat route, with its tools, and the server applies its own template and parsers."""
    max_new_tokens: int
    """The most tokens of each choice."""
    stream: bool = False
    """Ask for chunks. They must join to the answer that comes whole."""
    n: int = 1
    """How many choices. Above 1 it samples among the best token alone, as engines refuse several greedy choices."""
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    """The answer is JSON of this schema."""
    regex: str | None = None
    """The answer matches this pattern."""
    choice: tuple[str, ...] = ()
    """The answer is one of these."""
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Further fields of the body, such as `stop` or `tool_choice`. None leaves one out, also `temperature`."""
    random: bool = False
    """Set this if `fields` make it sample. Its text is then not compared, but its choices must not all be equal."""
    logprobs: int = 0
    """How many of the likeliest tokens to list at each position."""

    def __post_init__(self) -> None:
        insist(not isinstance(self.choice, str), "a query's choice is a list of texts, and not one")
        object.__setattr__(self, "choice", tuple(self.choice))
        insist(self.prompt, "a query has an empty prompt")
        insist(min(self.max_new_tokens, self.n) >= 1, f"a query has max_new_tokens={self.max_new_tokens}, n={self.n}")
        structures = (self.schema is not None) + (self.regex is not None) + bool(self.choice)
        insist(structures <= 1, "a query takes only one of schema, regex and choice")


@dataclass(frozen=True)
class Choice:
    """One of an answer's choices. In a stream, each text is its chunks joined."""

    text: str
    """A completion's text, or a message's content."""
    finish_reason: str | None = None
    """As the server spells it. None if it gives none."""
    reasoning: str = ""
    """What its reasoning parser took out of the text."""
    tool_calls: tuple[tuple[str, str], ...] = ()
    """Each call's name and arguments."""
    chunks: tuple[str, ...] = ()
    """The text of each chunk of a stream."""
    listings: tuple[Listing, ...] = field(default=(), hash=False)
    """With `Query.logprobs`: each token's text, its logprob, and the likeliest tokens in its place."""

    @property
    def said(self) -> str:
        """The reasoning, the text and the calls, in the order in which a model writes them."""
        return self.reasoning + self.text + "".join(name + arguments for name, arguments in self.tool_calls)


@dataclass(frozen=True)
class Answer:
    """A server's answer to a `Query`."""

    choices: tuple[Choice, ...]
    """In the order of their index."""
    new_tokens: int | None = None
    """Of all choices together, as its usage says."""
    acceptance: Acceptance | None = None
    """The counts of accepted drafts, where this route reports them."""
    reproduce: str | None = None
    """A `curl` line that sends the query."""
