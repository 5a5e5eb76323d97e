"""Two clients for my_engine.py: `HttpClient` talks to its server, and `LocalClient` loads it into this process."""

from dataclasses import replace
from functools import cached_property

import httpx
from transformers import AutoTokenizer

from specparity.harness import Acceptance, Client, EngineInfo, Feature, Output, Refused


class Tokenizer:
    def __init__(self, model):
        self.inner = AutoTokenizer.from_pretrained(model)

    def encode(self, text):
        return self.inner.encode(text)

    def encode_chat(self, chat):
        text = self.inner.apply_chat_template(chat.as_json(), add_generation_prompt=True, tokenize=False)
        return self.inner.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return self.inner.decode(list(tokens), skip_special_tokens=True)


class HttpClient(Client):
    features = frozenset({Feature.ACCEPTANCE, Feature.STOP_TOKENS, Feature.LOGPROBS})

    @cached_property
    def info(self):
        return httpx.get(f"{self.connection.url}/info").json()

    def send(self, **body):
        reply = httpx.post(f"{self.connection.url}/generate", json=body, timeout=self.connection.timeout)
        if reply.is_client_error:
            raise Refused(reply.text)
        return reply.raise_for_status().json()

    def describe(self):
        eos = (self.info["eos"],)
        return EngineInfo("my_engine", "1.0", self.connection.model, self.features, "float32", eos_tokens=eos)

    def tokenizer(self):
        return Tokenizer(self.connection.model)

    def stated(self):
        if steps := self.info["num_steps"]:
            return {"drafter": "draft_model", "num_steps": steps, "topk": 1}
        return {"drafter": None}

    def generate(self, call):
        request = call.request
        done = self.send(
            prompt=list(request.prompt),
            max_tokens=request.max_new_tokens,
            stop_ids=[*request.stop_tokens, *([] if request.ignore_eos else [self.info["eos"]])],
            top=request.logprobs or 0,
        )
        steps = tuple(done["accepted"])
        acceptance = Acceptance(sum(steps), drafted=len(steps) * self.info["num_steps"], per_step=steps)
        output = Output(tuple(done["tokens"]), "stop" if done["stopped"] else "length", acceptance=acceptance)
        if request.logprobs is None:
            return output
        top = tuple(tuple(map(tuple, row)) for row in done["top"])
        return replace(output, logprobs=tuple(done["logprobs"]), top_logprobs=top)


class LocalClient(HttpClient):
    concurrent = False

    @cached_property
    def engine(self):
        from my_engine import Engine

        return Engine(self.connection.model, **self.connection.args)

    @cached_property
    def info(self):
        return self.engine.info()

    def send(self, **body):
        return self.engine.generate(**body)

    def without_speculation(self):
        return LocalClient(replace(self.connection, role="baseline", args={}))
