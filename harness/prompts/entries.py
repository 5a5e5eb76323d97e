"""The shapes in which data sets and request logs hold one prompt."""

from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Chat, Message, Prompt

LIST_KEYS = ("prompts", "data")
PROMPT_KEYS = (
    *("input_ids", "prompt_token_ids", "token_ids"),
    *("messages", "conversations", "conversation", "turns"),
    *("prompt", "question", "text"),
)
MAX_TOKEN_ID = 1 << 24
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}


def is_one_prompt(values: list[object]) -> bool:
    """Whether a list is one prompt's token ids or turns, and not a list of prompts."""
    return bool(values) and (isinstance(values[0], int | float) or _is_turn(values[0]))


def parse_entry(entry: object, place: str) -> Prompt:
    try:
        return Prompt(_content(entry), place)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _content(entry: object) -> str | Chat | Tokens:
    if isinstance(entry, dict):
        entry = _field(entry)
    if isinstance(entry, str):
        insist(entry, "the prompt is empty")
        return _text(entry)
    if isinstance(entry, list) and is_one_prompt(entry):
        return _chat(entry) if _is_turn(entry[0]) else _token_ids(entry)
    raise InputError(f"expected text, chat messages or token ids, not {_brief(entry)}")


def _field(entry: dict[str, Any]) -> object:
    fields = {key.strip().lower(): value for key, value in entry.items() if value is not None}
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        return _field(fields["body"])
    key = next((key for key in PROMPT_KEYS if key in fields), None)
    if key is None:
        for name in PROMPT_KEYS:
            insist(name not in entry, f'"{name}" is null')
        raise InputError(f'no "prompt", "messages", "conversations" or "input_ids" among the keys {_brief([*entry])}')
    value = fields[key]
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        return [{"role": "user", "content": value[0]}]  # MT-Bench: later turns follow answers that it does not hold
    insist(not (key.endswith("_ids") and isinstance(value, str)), f'"{key}" is text, not a list of token ids')
    return value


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
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    insist(isinstance(content, str), f"the {role} turn holds {_brief(content)}, and only text is read")
    return Message(role, _text(content))


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text holds half of a surrogate pair, {text[error.start]!a}") from error
    return text


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
