"""The shapes in which data sets and request logs hold one prompt."""

import json
import re
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Chat, Message, Prompt

LIST_KEYS = ("prompts", "data")
_STRUCTURED_KEYS = (
    *("input_ids", "prompt_token_ids", "token_ids"),
    *("messages", "conversations", "conversation", "turns"),
)
PROMPT_KEYS = (*_STRUCTURED_KEYS, "prompt", "question", "text", "instruction")
MAX_TOKEN_ID = 1 << 24
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **{role: role for role in ("system", "developer", "function_call")},
}


def is_one_prompt(values: list[object]) -> bool:
    """Whether a list is one prompt's token ids or turns, and not a list of prompts."""
    if values and isinstance(values[0], int | float):
        return not any(isinstance(value, dict | list) for value in values)
    return bool(values) and _is_turn(values[0])


def parse_entry(entry: object, place: str) -> Prompt:
    try:
        return Prompt(_content(entry), place)
    except InputError as error:
        return Prompt("", place, str(error))


def _content(entry: object) -> str | Chat | Tokens:
    if isinstance(entry, dict):
        return _row(entry)
    if isinstance(entry, str):
        insist(entry, "the prompt is empty")
        return _text(entry)
    if isinstance(entry, list) and is_one_prompt(entry):
        return _chat(entry) if _is_turn(entry[0]) else _token_ids(entry)
    raise InputError(f"expected text, chat messages or token ids, not {_brief(entry)}")


def _row(entry: dict[str, Any]) -> str | Chat | Tokens:
    fields = {key.strip().lower(): value for key, value in entry.items() if value is not None}
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        return _row(fields["body"])
    key = next((key for key in PROMPT_KEYS if key in fields), None)
    if key is None:
        for name in PROMPT_KEYS:
            insist(name not in entry, f'"{name}" is null')
        raise InputError(f'no "prompt", "messages", "conversations" or "input_ids" among the keys {_brief([*entry])}')
    value = fields[key]
    if isinstance(value, dict):
        raise InputError(f"expected text, chat messages or token ids, not {_brief(value)}")
    if key in _STRUCTURED_KEYS and isinstance(value, str) and re.match(r"\s*\[\s*[\d{\"']", value):
        value = _decoded(value, key)
    insist(not (key.endswith("_ids") and isinstance(value, str)), f'"{key}" is text, not a list of token ids')
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = [{"role": "user", "content": value[0]}]  # MT-Bench: later turns follow answers that it does not hold
    if key == "instruction":
        value = _alpaca(fields)
    content = _content(value)
    return content if isinstance(content, tuple) else _with_system_and_tools(content, fields)


def _alpaca(fields: dict[str, Any]) -> object:
    """The instruction and its input, which Dolly calls the context, after any earlier questions and answers."""
    parts = (fields.get(key, "") for key in ("instruction", "input", "context"))
    text = "\n\n".join(filter(None, (_plain(part, "the instruction") for part in parts)))
    if not (text and (history := _listed(fields.get("history"), "history"))):
        return text
    insist(all(isinstance(pair, list) and len(pair) == 2 for pair in history), '"history" must be a list of pairs')
    turns = [*(turn for pair in history for turn in pair), text]
    return [{"role": "assistant" if number % 2 else "user", "content": turn} for number, turn in enumerate(turns)]


def _with_system_and_tools(content: str | Chat, fields: dict[str, Any]) -> str | Chat:
    """Adds the row's system prompt and tools. Only a chat has a place for them, so a text becomes a user's turn."""
    system = _plain(fields.get("system") or fields.get("system_prompt") or "", '"system"')
    tools = tuple(_function(tool, "tool") for tool in _listed(fields.get("tools") or fields.get("functions"), "tools"))
    if not (system or tools):
        return content
    messages = content.messages if isinstance(content, Chat) else (Message("user", content),)
    if system and messages[0] != Message("system", system):
        messages = (Message("system", system), *messages)
    return Chat(messages, tools)


def _token_ids(values: list[Any]) -> Tokens:
    for value in values:
        whole = type(value) in (int, float) and 0 <= value < MAX_TOKEN_ID and value == int(value)
        insist(whole, f"{_brief(value)} is not a token id")
    return tuple(map(int, values))


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _chat(turns: list[Any]) -> Chat:
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1].role == "assistant":  # a data set's own answer
        messages.pop()
    insist(any(message.role == "user" for message in messages), "the chat has no turn of the user")
    return Chat(tuple(messages))


def _message(turn: Any) -> Message:
    insist(_is_turn(turn), f'a turn needs "role" and "content", or "from" and "value", not {_brief(turn)}')
    name = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(name).strip().lower())
    if role is None:
        raise InputError(f"the role {_brief(name)} is not system, user, assistant or tool")
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if role == "function_call":  # ShareGPT has the call in place of the text
        role, content, calls = "assistant", None, content
    extra: dict[str, Any] = {
        key: _text(turn[key]) for key in ("tool_call_id", "name") if isinstance(turn.get(key), str)
    }
    if calls := _listed(calls, "tool_calls"):
        extra["tool_calls"], content = list(map(_call, calls)), content or ""
    return Message(role, _plain(content, f"the {role} turn"), extra)


def _function(value: object, what: str) -> dict[str, Any]:
    """A tool or a call, as OpenAI's API wraps it. Data sets often hold the bare function."""
    wrapped = value if isinstance(value, dict) and "function" in value else {"type": "function", "function": value}
    named = isinstance(wrapped["function"], dict) and "name" in wrapped["function"]
    insist(named, f"the {what} {_brief(value)} names no function")
    _text(json.dumps(wrapped, ensure_ascii=False))
    return wrapped


def _call(value: object) -> dict[str, Any]:
    call = {"type": "function", **_function(value, "call")}
    arguments = _decoded(call["function"].get("arguments") or {}, "arguments")
    return _function(call | {"function": call["function"] | {"arguments": arguments}}, "call")


def _decoded(value: object, key: str) -> object:
    """Parses a value that is JSON text, as tables and OpenAI's API hold lists and objects."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f'"{key}" is not JSON: {_brief(value)}') from None


def _listed(value: object, key: str) -> list[Any]:
    value = _decoded(value or [], key) or []
    return value if isinstance(value, list) else [value]


def _plain(content: Any, what: str) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    insist(isinstance(content, str), f"{what} holds {_brief(content)}, and only text is read")
    return _text(content)


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds half of a surrogate pair, {text[error.start]!a}") from error
    return text


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
