"""The toy engine behind a mock of trtllm-serve, which refuses what that server's request models and sampler refuse."""

import contextlib
import json
import math
import re
import threading
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from toy_engine import EOS, VOCAB, Job, decode, encode
from toy_server import END_TEXT, Refusal, Server, Toy

COLOURS = json.dumps({"colours": ["red", "green", "red"]})


def require(condition, message):
    if not condition:
        raise ValueError(message)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Streaming(Strict):
    include_usage: bool | None = True
    continuous_usage_stats: bool | None = False


class Format(Strict):
    """Without `json_schema`, which only later releases know."""

    type: Literal["text", "json", "json_object", "regex", "ebnf"]
    schema_: dict | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class Name(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"] = "function"
    function: Name


class Shared(Strict):
    model: str
    max_tokens: int | None = None
    n: int = 1
    stream: bool | None = False
    stream_options: Streaming | None = None
    response_format: Format | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int = Field(0, ge=0)
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = None
    repetition_penalty: float = 1
    frequency_penalty: float | None = 0
    presence_penalty: float | None = 0
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def check_sampling(self):
        require(self.stream or not self.stream_options, "stream_options without a stream")
        greedy = self.temperature == 0 or self.top_k == 1 or self.top_p == 0
        require(self.n == 1 or not greedy, "several greedy choices")
        for token, bias in (self.logit_bias or {}).items():
            require(0 <= int(token) < VOCAB and abs(bias) <= 100, "a bias out of range")
        return self


class CompletionRequest(Shared):
    prompt: list[int] | str
    logprobs: int | None = Field(None, ge=0, le=20)
    detokenize: bool = True


class ChatCompletionRequest(Shared):
    messages: list[dict[str, Any]]
    logprobs: bool | None = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = "none"
    cache_salt: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def check_chat(self):
        require(self.logprobs or self.top_logprobs is None, "top_logprobs without logprobs")
        require(self.tools or self.tool_choice in ("none", "auto"), "tool_choice without tools")
        return self


ROUTES = {"/v1/completions": CompletionRequest, "/v1/chat/completions": ChatCompletionRequest}


@dataclass
class ToyTensorRT(Toy):
    owner: str = "tensorrt_llm"
    wrong: str = ""
    """Under speculation: `stream` loses a chunk, `choices` spoils the second, and `mask` drops a structure."""
    died: bool = False
    """It was asked for logprobs under speculation, which some releases do not survive."""

    def answer(self, path, body):
        if path not in ROUTES:
            schemas = {model.__name__: model.model_json_schema() for model in ROUTES.values()}
            return {
                "/health": {},
                "/version": {"version": "1.3.0"},
                "/v1/models": {"data": [{"id": self.model, "owned_by": self.owner}]},
                "/openapi.json": {"components": {"schemas": schemas}},
            }.get(path)
        try:
            request = ROUTES[path].model_validate(body)
        except ValidationError as error:
            raise Refusal(str(error)) from None
        if self.drafts and request.logprobs:
            self.died = True
            raise Refusal("no logprobs under speculation")
        return self._reply(request, isinstance(request, ChatCompletionRequest))

    def _reply(self, request, chat):
        prompt = "".join(f"{one['role']}: {one['content']}\n" for one in request.messages) if chat else request.prompt
        prompt = (encode(prompt) if isinstance(prompt, str) else prompt)[-(request.truncate_prompt_tokens or 0) :]
        if len(prompt) >= self.context:
            raise Refusal("the prompt is longer than max_seq_len")
        outputs = [self._output(request, prompt, index) for index in range(request.n)]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": sum(len(tokens) for tokens, _, _ in outputs)}
        usage["prompt_tokens_details"] = {"cached_tokens": 0}
        if not request.stream:
            choices = [self._piece(request, chat, tokens, rows) | end for tokens, rows, end in outputs]
            return {"choices": choices, "usage": usage}
        chunks = []
        for tokens, _, end in outputs:
            parts = [tokens[start : start + 3] for start in range(0, len(tokens), 3)]
            kept = parts[:1] + parts[2:] if self.wrong == "stream" else parts
            chunks += [self._piece(request, chat, part, []) | {"index": end["index"]} for part in kept]
            chunks.append(self._piece(request, chat, [], []) | end)
        last = [{"choices": [], "usage": usage}] if request.stream_options else []
        return (*({"choices": [chunk], "usage": None} for chunk in chunks), *last)

    def _output(self, request, prompt, index):
        """The tokens lack the EOS and the stop, unless the request asks for the latter."""
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        job = Job(
            prompt,
            min(request.max_tokens or math.inf, self.context - len(prompt)),
            1 if request.temperature is None else request.temperature,
            1 if request.min_p == 1 else request.top_k,
            1 if request.top_p is None else request.top_p,
            None if request.seed is None else request.seed + index,
            stops,
            (*(request.stop_token_ids or ()), *(() if request.ignore_eos else (EOS,))),
            [(int(token), bias) for token, bias in (request.logit_bias or {}).items()],
            request.repetition_penalty,
            request.frequency_penalty,
            request.presence_penalty,
        )
        done = self.run(job)
        tokens, reason = done.tokens, None
        if done.reason == "word":
            reason = next(stop for stop in stops if stop in decode(tokens))
            tokens = tokens if request.include_stop_str_in_output else encode(done.text)
        elif done.reason == "eos":
            reason = tokens[-1] or None
            tokens = tokens if reason and request.include_stop_str_in_output else tokens[:-1]
        end = {"index": index, "finish_reason": "length" if done.reason == "limit" else "stop", "stop_reason": reason}
        end["avg_decoded_tokens_per_iter"] = len(done.tokens) / max(len(done.tokens) - done.accepted, 1)
        if (text := _structured(request)) and self.wrong != "mask":
            return encode(text), [], end | {"finish_reason": "stop"}
        return tokens[::-1] if self.wrong == "choices" and index == 1 else tokens, done.raw, end

    def _piece(self, request, chat, tokens, rows):
        depth = (request.top_logprobs or 1) if chat else request.logprobs
        listed = [
            (_text(token), row[token], {_text(int(t)): row[t] for t in np.argsort(-row)[:depth]})
            for token, row in zip(tokens, rows if request.logprobs else (), strict=False)
        ]
        if not chat:
            columns = {name: [one[n] for one in listed] for n, name in enumerate(_COLUMNS)}
            shown = {"text": decode(tokens), "token_ids": None} if request.detokenize else {"text": ""}
            return {"token_ids": tokens, "logprobs": columns if listed else None} | shown
        message = {"content": decode(tokens), "reasoning_content": None, "tool_calls": []}
        if isinstance(request.tool_choice, NamedTool):
            call = {"name": request.tool_choice.function.name, "arguments": decode(tokens)}
            if request.stream and tokens:  # A delta may leave the name out, and the last one brings it.
                call["name"] = None
            message = {"content": "", "tool_calls": [{"function": call} | ({"index": 0} if request.stream else {})]}
        content = [
            {"token": text, "logprob": own, "top_logprobs": [{"token": t, "logprob": s} for t, s in top.items()]}
            for text, own, top in listed
        ]
        return {"delta" if request.stream else "message": message, "logprobs": {"content": content} if listed else None}


_COLUMNS = ("tokens", "token_logprobs", "top_logprobs")


def _text(token):
    return END_TEXT if token == EOS else decode([token])


def _structured(request):
    """It has no grammar engine, but knows a text for each structure that the suites ask for."""
    if isinstance(getattr(request, "tool_choice", None), NamedTool):
        return COLOURS
    if (structure := request.response_format) is None or structure.type == "text":
        return None
    if structure.type != "regex":
        return COLOURS
    texts = "one two three one two three", "The colour that I like best is green."
    return next(text for text in texts if re.fullmatch(structure.regex, text))


@contextlib.contextmanager
def serving_tensorrt(**fields):
    with Server(ToyTensorRT(**fields)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
