"""The toy engine on loopback, speaking llama.cpp's interface or one of several OpenAI dialects.

As a program: toy_server.py PORT [NAME=JSON ...], with the fields of `Toy`.
"""

import contextlib
import json
import math
import os
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, takewhile

import numpy as np
from toy_engine import EOS, VOCAB, Engine, Job, decode, encode

END_TEXT = "<|endoftext|>"
OPENAI_FIELDS = {"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "seed", "stop", "stream"}
OPENAI_FIELDS |= {"frequency_penalty", "presence_penalty"}
TRT_FIELDS = OPENAI_FIELDS | {"detokenize", "top_k", "stop_token_ids", "ignore_eos", "repetition_penalty", "min_p"}
TRT_FIELDS |= {"logprobs"}


class Refusal(Exception):
    pass


@dataclass
class Toy(Engine):
    dialect: str = "llamacpp"
    """Or `ids` like vLLM, `trt` like TensorRT-LLM, `logprobs` with text and logprobs, `text`, or `chat`."""
    model: str = "toy"
    parameters: int = 1000
    loras: int = 0
    key: str = ""
    context: int | None = None
    shows_hits: bool = True
    shows_acceptance: bool = True
    busy: list = field(default_factory=list)
    """The statuses and Retry-After values that the next requests get."""
    trouble: str = ""
    """What meets a completion of more than one token: stall, dribble, die, drop, html, shape, token, 400 or 500."""
    bodies: list = field(default_factory=list)
    caches: dict = field(default_factory=dict)
    slots: cycle = field(default_factory=lambda: cycle(range(4)))

    def answer(self, path, body):
        routes = {
            "/health": dict,
            "/v1/models": self._models,
            "/v1/chat/completions" if self.dialect == "chat" else "/v1/completions": lambda: self._openai(body),
        }
        if self.dialect == "llamacpp":
            routes |= {
                "/props": lambda: {"build_info": "toy", "default_generation_settings": {"n_ctx": 4096}},
                "/lora-adapters": lambda: [{"id": n, "path": f"/x/lora-{n}.gguf"} for n in range(self.loras)],
                "/tokenize": lambda: {"tokens": self._tokenize(body)},
                "/detokenize": lambda: {"content": END_TEXT if body["tokens"] == [EOS] else decode(body["tokens"])},
                "/apply-template": lambda: {
                    "prompt": "".join(f"{m['role']}: {m['content']}\n" for m in body["messages"])
                },
                "/completion": lambda: self._native(body),
            }
        return routes[path]() if path in routes else None

    def _models(self):
        meta = {"n_params": self.parameters, "size": 4 * self.parameters, "n_vocab": VOCAB, "n_embd": 8}
        card = {"id": self.model, **({"meta": meta} if self.dialect == "llamacpp" else {})}
        card |= {"max_model_len": self.context, "owned_by": "tensorrt_llm" if self.dialect == "trt" else "toy"}
        return {"data": [card, *({"id": f"lora-{n}", "parent": self.model} for n in range(self.loras))]}

    def _tokenize(self, body):
        return encode(body["content"].replace(END_TEXT, "\0") if body["parse_special"] else body["content"])

    def _spelling(self, token):
        return END_TEXT if token == EOS and self.dialect == "trt" else decode([token])

    def _hit(self, key, prompt, tokens):
        held, self.caches[key] = self.caches.get(key, []), prompt + tokens[:-1]
        return sum(1 for _ in takewhile(bool, map(int.__eq__, held, prompt[:-1])))

    def _native(self, body):
        penalties = "penalties" in body["samplers"]
        if body.get("repeat_last_n", 0) < 0:
            raise Refusal("repeat_last_n must be between 0 and 2147483647")
        job = Job(
            body["prompt"],
            body["n_predict"],
            body["temperature"],
            body.get("top_k", 0),
            body.get("top_p", 1),
            body.get("seed"),
            body.get("stop", ()),
            bias=[*body.get("logit_bias", ()), *[(EOS, -math.inf)] * body["ignore_eos"]],
            adapter=next((n + 1 for n in range(self.loras) if "lora" not in body or body["lora"][n]["scale"]), 0),
            **{n: body[f"{f}_penalty"] for n, f in _PENALTIES.items() if penalties},
        )
        job.presence += 4 * body.get("dry_multiplier", 0) * ("dry" in body["samplers"])
        done = self.run(job)
        slot = body["id_slot"] if "id_slot" in body else next(self.slots)
        hit = self._hit((slot, job.adapter), job.prompt, done.tokens) * body["cache_prompt"]
        timings = {
            "cache_n": hit,
            **({"draft_n": done.drafted, "draft_n_accepted": done.accepted} if done.drafted else {}),
        }
        reply = {"content": done.text, "tokens": done.tokens, "id_slot": slot, "stop": True, "stop_type": done.reason}
        reply |= {"timings": timings, "generation_settings": {"logit_bias": [{"token": EOS, "bias": None}]}}
        if body.get("post_sampling_probs"):
            top = [{"id": t, "prob": math.exp(score)} for t, score in _top(done.shaped[0], body["n_probs"])]
            reply["completion_probabilities"] = [{"id": done.tokens[0], "top_probs": top}]
        elif depth := body.get("n_probs"):
            rows = [
                {
                    "id": token,
                    "logprob": row[token],
                    "top_logprobs": [{"id": t, "logprob": s} for t, s in _top(row, depth)],
                }
                for token, row in zip(done.tokens, done.raw, strict=True)
            ]
            placeholders = [{"id": token, "logprob": 0.0, "top_logprobs": []} for token in done.tokens]
            reply["completion_probabilities"] = rows[:1] + (placeholders if self.drafts else rows)[1:]
        if not body.get("stream"):
            return reply
        return (*({"content": decode([t]), "tokens": [t], "stop": False} for t in done.tokens), reply | {"tokens": []})

    def _openai(self, body):
        known = {"trt": TRT_FIELDS, "text": OPENAI_FIELDS}.get(self.dialect, body)
        if unknown := set(body) - set(known):
            raise Refusal(f"extra fields: {sorted(unknown)}")
        if self.dialect == "trt" and (body.get("top_k", 0) < 0 or (self.drafts and "logprobs" in body)):
            raise Refusal("require top_k >= 0, and no logprobs under speculation")
        if self.dialect == "llamacpp" and "cache_prompt" in body:
            raise Refusal("the toy answers no query in text")
        rich = body if self.dialect in ("ids", "trt") else {}
        prompt = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        job = Job(
            encode(prompt) if isinstance(prompt, str) else prompt,
            body["max_tokens"],
            body["temperature"],
            rich.get("top_k", 0),
            body.get("top_p", 1),
            body.get("seed"),
            body.get("stop", ()),
            (*rich.get("stop_token_ids", ()), *[EOS] * (not rich.get("ignore_eos"))),
            adapter=int(body["model"][-1]) + 1 if body["model"].startswith("lora-") else 0,
            **{name: body[f"{name}_penalty"] for name in _PENALTIES if f"{name}_penalty" in body},
        )
        if len(job.prompt) + job.limit > (self.context or math.inf):
            raise Refusal("the request is longer than the context")
        done = self.run(job)
        choice = {"finish_reason": "length" if done.reason == "limit" else "stop"}
        choice |= {"message": {"content": done.text}} if self.dialect == "chat" else {"text": done.text}
        usage = {"prompt_tokens": len(job.prompt), "completion_tokens": len(done.tokens)}
        reply = {"choices": [choice], "usage": usage}
        if self.dialect == "trt":
            choice["avg_decoded_tokens_per_iter"] = len(done.tokens) / max(len(done.tokens) - done.accepted, 1)
            if not body.get("detokenize", True):
                ended = done.reason == "eos"
                choice |= {"text": "", "token_ids": done.tokens[: len(done.tokens) - ended]}
                choice["stop_reason"] = done.tokens[-1] or None if ended else None
        elif self.dialect in ("ids", "logprobs") and self.shows_acceptance:
            reply["timings"] = {"draft_n": done.drafted, "draft_n_accepted": done.accepted}
        if self.dialect == "ids":
            choice["token_ids"] = done.tokens if body.get("return_token_ids") else None
            hit = self._hit(body.get("cache_salt"), job.prompt, done.tokens)
            usage["prompt_tokens_details"] = {"cached_tokens": hit} if self.shows_hits else None
        if self.dialect in ("ids", "logprobs", "trt") and (depth := body.get("logprobs")):
            name = "token_id:{}".format if rich.get("return_tokens_as_token_ids") else self._spelling
            choice["logprobs"] = {
                "tokens": [name(token) for token in done.tokens],
                "token_logprobs": [row[token] for token, row in zip(done.tokens, done.raw, strict=True)],
                "top_logprobs": [{name(t): score for t, score in reversed(_top(row, depth))} for row in done.raw],
            }
        chunks = ({"choices": [{"token_ids": [token] if rich else None}]} for token in done.tokens)
        return tuple(chunks) if body.get("stream") else reply


_PENALTIES = {"repetition": "repeat", "frequency": "frequency", "presence": "presence"}


def _top(row, depth):
    return [(int(token), float(row[token])) for token in np.argsort(-row, kind="stable")[:depth]]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve({})

    def do_POST(self):
        self._serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass

    def _serve(self, body):
        toy = self.server.toy
        toy.bodies.append((self.path, body))
        if toy.key and self.headers["Authorization"] != f"Bearer {toy.key}":
            return self._send(401, "{}")
        if toy.busy:
            status, retry_after = toy.busy.pop(0)
            return self._send(status, '{"error": "try again"}', retry_after)
        trouble = toy.trouble if body.get("n_predict", body.get("max_tokens", 0)) > 1 else ""
        if trouble not in ("", "token"):
            return self._misbehave(trouble)
        try:
            reply = toy.answer(self.path, body)
        except Refusal as refusal:
            return self._send(400, json.dumps({"error": str(refusal)}))
        if isinstance(reply, tuple):
            return self._send(200, "".join(f"data: {json.dumps(event)}\n\n" for event in reply))
        return self._send(404 if reply is None else 200, json.dumps(reply | {"tokens": [VOCAB]} if trouble else reply))

    def _misbehave(self, trouble):
        if trouble == "die":
            os._exit(9)
        if trouble == "dribble":
            self._send(200, "")
        while trouble in ("stall", "dribble") and self.server.toy.trouble:
            time.sleep(0.02)
            with contextlib.suppress(OSError):
                self.wfile.write(b" " * (trouble == "dribble"))
        if trouble.isdigit():
            self._send(int(trouble), json.dumps({"error": f"no, and you sent {self.headers['Authorization']}"}))
        if trouble in ("html", "shape"):
            self._send(200, "<html>\x1b[2Jhello" if trouble == "html" else '{"tokens": 3}')

    def _send(self, status, text, retry_after=None):
        with contextlib.suppress(OSError):
            self.send_response(status)
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(text.encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, toy, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.toy, self.url = toy, f"http://127.0.0.1:{self.server_port}"


@contextlib.contextmanager
def serving(**fields):
    with Server(Toy(**fields)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.toy.trouble = ""
            server.shutdown()


if __name__ == "__main__":
    port, *settings = sys.argv[1:]
    print("pid", os.getpid(), "key", os.environ.get("SPECPARITY_API_KEY"), flush=True)
    fields = {name: json.loads(value) for name, value in (setting.split("=", 1) for setting in settings)}
    Server(Toy(**fields), int(port)).serve_forever()
