"""Sends a `Query` to a server's OpenAI routes. Engines differ only in how they name a structure and a cold cache."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from specparity.harness.clients.calls import Refused, fresh_cache
from specparity.harness.clients.openai import replies
from specparity.harness.clients.openai.dialect import CHATS, COMPLETIONS
from specparity.harness.clients.queries import Answer, Choice, Query
from specparity.harness.clients.web import Web
from specparity.harness.core.verdicts import Unsupported

Json = dict[str, Any]


def answer(web: Web, query: Query, wire: str, always: Mapping[str, Any]) -> Answer:
    """`wire` is the engine's name as in its models' `owned_by`, and `always` holds the fields of every request."""
    path, body = COMPLETIONS if isinstance(query.prompt, str) else CHATS, _body(query, wire, always)
    if not query.stream:
        with web.answer(path, body) as reply:
            return _gathered([reply], query, web.curl(path, body))
    with web.events(path, body) as events:
        received = list(events)
    with web.reading(received[-3:], path, body):
        return _gathered(received, query, web.curl(path, body))


def parameters(web: Web) -> tuple[str, ...]:
    """The fields of both routes, from the server's OpenAPI description. Empty if it serves none."""
    try:
        schemas = web.get("/openapi.json").get("components", {}).get("schemas", {})
    except Refused:
        return ()
    models = (schemas.get(name, {}) for name in ("CompletionRequest", "ChatCompletionRequest"))
    return tuple(dict.fromkeys(name for model in models for name in model.get("properties", ())))


def _body(query: Query, wire: str, always: Mapping[str, Any]) -> Json:
    body: Json = {**always, "max_tokens": query.max_new_tokens, "temperature": 0}
    if isinstance(query.prompt, str):
        body |= {"prompt": query.prompt, "logprobs": query.logprobs or None}
    else:
        body |= {"messages": query.prompt.as_json(), "tools": list(query.prompt.tools) or None}
        body |= {"logprobs": True, "top_logprobs": query.logprobs} if query.logprobs else {}
    if query.n > 1:
        body |= {"n": query.n} | ({} if query.random else {"temperature": 1, "top_k": 1, "top_p": 1e-6})
    if query.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    own: dict[str, Json] = {
        "vllm": {"cache_salt": fresh_cache()},
        "sglang": {"cache_salt": fresh_cache(), "return_spec_tokens_details": True},
        "llamacpp": {"cache_prompt": False},
    }
    body |= own.get(wire, {}) | _structure(query, wire) | dict(query.fields)
    return {name: value for name, value in body.items() if value is not None}


def _structure(query: Query, wire: str) -> Json:
    if query.schema is not None:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": query.schema}}}
    if not (pattern := query.regex or "|".join(map(re.escape, query.choice))):
        return {}
    match wire:
        case "vllm":
            return {"structured_outputs": {"choice": query.choice} if query.choice else {"regex": pattern}}
        case "sglang":
            return {"regex": pattern}
        case "tensorrt_llm":
            return {"response_format": {"type": "regex", "regex": pattern}}
        case "llamacpp" if query.choice:
            return {"grammar": "root ::= " + " | ".join(json.dumps(one, ensure_ascii=False) for one in query.choice)}
    raise Unsupported(f"the server has no known field for a {'choice' if query.choice else 'regex'}")


def _gathered(events: list[Json], query: Query, reproduce: str) -> Answer:
    """A whole answer is read as a stream of one event. A stream may end in one that holds only counts."""
    pieces: dict[int, list[Json]] = defaultdict(list)
    for event in events:
        if error := event.get("error"):
            raise ValueError(f"it ends in an error: {error}")
        for place, piece in enumerate(event["choices"]):
            pieces[piece.get("index", place)].append(piece)
    last: Json = {name: value for event in events for name, value in event.items() if value}
    usage = last.get("usage", {})
    choices = tuple(_choice(pieces[index], query) for index in sorted(pieces))
    return Answer(choices, usage.get("completion_tokens"), replies.acceptance(last), reproduce)


def _choice(pieces: list[Json], query: Query) -> Choice:
    parts = [piece.get("message") or piece.get("delta") or {"content": piece.get("text")} for piece in pieces]
    chunks = tuple(part.get("content") or "" for part in parts)
    return Choice(
        "".join(chunks),
        next((piece["finish_reason"] for piece in reversed(pieces) if piece.get("finish_reason")), None),
        "".join(part.get("reasoning_content") or part.get("reasoning") or "" for part in parts),
        _tool_calls(parts),
        chunks if query.stream else (),
        tuple(row for piece in pieces for row in replies.listings(piece)) if query.logprobs else (),
    )


def _tool_calls(parts: Iterable[Json]) -> tuple[tuple[str, str], ...]:
    calls: dict[int, tuple[str, str]] = {}
    for part in parts:
        for place, call in enumerate(part.get("tool_calls") or ()):
            index, function = place if call.get("index") is None else call["index"], call.get("function") or {}
            name, arguments = calls.get(index, ("", ""))
            calls[index] = name + (function.get("name") or ""), arguments + (function.get("arguments") or "")
    return tuple(calls.values())
