"""A llama.cpp server on loopback that can be wrong in one chosen way: wrong_server.py PORT DRAFTS WRONG.

Its model writes letters and copies what it has seen, so that n-gram drafts get accepted. Tokens are bytes.

WRONG is when it emits a wrong token: late:N (from the Nth new token), prompt:N (over N tokens), exactly:N (of N
tokens), load:N (N requests at once), flaky:N (as prompt:N, one time in three), penalty (under one), both:N (that, or as
prompt:N), stream, chat, choices, tools, reasoning, or flush (after a slot was erased).
Or what else goes wrong: dies:N (at a prompt over N tokens), cold (it reuses no prefix), mute (it refuses chats),
schema and logit_bias (they are not applied to drafts), picky (the latter, and it refuses a
bias above 0), leak (a stream passes its stop), endless (it has no finish reason), usage (it omits drafts), twins
(sampled choices share their draws), and drafts that are lost: useless (all), tired:N (from the Nth new token), far:N
(after N prompt tokens), aging:N (after N requests), worn (after an abort), and stale (after a slot was erased).
"""

import contextlib
import functools
import itertools
import json
import math
import os
import random
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LETTERS = b" abcdefghijklmnopqrstuvwxyz"
OPENING, CLOSING = '{"colours": ["', '"]}'


class State:
    def __init__(self, drafts, wrong):
        self.drafts, self.lock, self.running = drafts, threading.Lock(), 0
        self.caches, self.slots, self.history = {}, itertools.cycle(range(8)), set()
        self.turns = itertools.count()
        self.wrong, _, amount = wrong.partition(":")
        self.amount = int(amount or 0)


def copied(context, width):
    start = context[:-1].rfind(context[-width:]) if len(context) > width else -1
    return context[start + width :] if start >= 0 else b""


@functools.lru_cache(1 << 14)
def logits(context):
    draw = random.Random(zlib.crc32(context))
    row = {token: draw.gauss(0, 2) for token in LETTERS}
    for token in copied(context, 4)[:1].strip(b"\0"):
        row[token] = max(row.values()) + (3.0 if copied(context, 7) else draw.gauss(0.5, 1.5))
    return row


def ranked(row):
    total = math.log(sum(map(math.exp, row.values())))
    return sorted(((token, score - total) for token, score in row.items()), key=lambda pair: -pair[1])


def shaped(row, body):
    bias = body.get("logit_bias", ())
    row = {token: score for token, score in row.items() if "response_format" not in body or token not in b"e "}
    for token, amount in bias.items() if isinstance(bias, dict) else bias:
        row[int(token)] = row.get(int(token), -12) + amount
    return ranked(row)


def sample(top, body, draw):
    top = top[: body["top_k"]] if body.get("top_k", 0) > 0 else top
    kept, total = [], 0
    for token, score in ranked({token: (score - top[0][1]) / body["temperature"] for token, score in top}):
        if total < body.get("top_p", 1):
            kept.append((token, math.exp(score)))
        total += math.exp(score)
    return draw.choices(*zip(*kept, strict=True))[0]


def text_of(tokens):
    return bytes(token for token in tokens if token).decode(errors="replace")


def generate(state, prompt, limit, body, choice=0):
    """The tokens, their text, their raw and shaped rows, the drafts made and accepted, and whether a stop ended it."""
    wrong, amount = state.wrong, state.amount
    draw = random.Random(f"{body.get('seed', random.random())} {0 if wrong == 'twins' else choice}")
    if wrong == "dies" and len(prompt) > amount:
        os._exit(1)
    penalized = bool(body.get("frequency_penalty")) and not body["temperature"]
    spoiled = {
        "flaky": len(prompt) > amount and next(state.turns) % 3 == 0,
        "penalty": penalized,
        "both": penalized or len(prompt) > amount,
        "stream": body.get("stream"),
        "chat": "messages" in body,
        "reasoning": "messages" in body and limit == 64,
        "tools": "tools" in body,
        "choices": choice == 1,
        "prompt": len(prompt) > amount,
        "exactly": len(prompt) == amount,
        "load": state.running >= amount,
        "flush": "erase" in state.history,
    }.get(wrong)
    lost = {
        "useless": True,
        "aging": wrong == "aging" and next(state.turns) > amount,
        "far": len(prompt) > amount,
        "worn": "abort" in state.history,
        "stale": "erase" in state.history,
    }
    unshaped = {"schema": "response_format", "logit_bias": "logit_bias", "picky": "logit_bias"}.get(wrong) in body
    tokens, rows, draft, drafted, accepted, stopped = [], [], None, 0, 0, False
    while not stopped and len(tokens) < limit:
        context = bytes(prompt + tokens)
        if draft is None and tokens:
            draft = list(copied(context, 2)[: state.drafts])
            drafted += len(draft)
        proposed = draft.pop(0) if draft else None
        if lost.get(wrong) or (wrong == "tired" and len(tokens) >= amount):
            proposed = None
        raw = logits(context)
        top = shaped(raw, {} if unshaped and proposed else body)
        token = sample(top, body, draw) if body.get("temperature") else top[0][0]
        if (spoiled and limit > 1) or (wrong == "late" and len(tokens) >= amount):
            token = top[-1][0]
        accepted += token == proposed
        draft = draft if token == proposed else None
        tokens.append(token)
        rows.append((ranked(raw), top))
        stopped = any(stop in text_of(tokens) for stop in body.get("stop", ()))
    text = text_of(tokens)
    text = text[: min((text.find(stop) for stop in body.get("stop", ()) if stop in text), default=None)]
    return tokens, text, rows, {"draft_n": drafted, "draft_n_accepted": accepted}, stopped


def native(state, body):
    prompt = body["prompt"]
    tokens, text, rows, timings, stopped = generate(state, prompt, body["n_predict"], body)
    slot = body["id_slot"] if "id_slot" in body else next(state.slots)
    held, state.caches[slot] = state.caches.get(slot, []), prompt + tokens[:-1]
    timings["cache_n"] = len(os.path.commonprefix([held, prompt[:-1]])) * body["cache_prompt"]  # noqa: RUF071
    timings["cache_n"] *= state.wrong != "cold"
    reply = {"content": text, "tokens": tokens, "id_slot": slot, "stop": True, "timings": timings}
    reply |= {
        "stop_type": "word" if stopped else "limit",
        "generation_settings": {"logit_bias": [{"token": 0, "bias": None}]},
    }
    if depth := body.get("n_probs"):
        reply["completion_probabilities"] = [
            {
                "id": token,
                "logprob": dict(raw).get(token, -20),
                "top_logprobs": [{"id": t, "logprob": s} for t, s in raw[:depth]],
            }
            for token, (raw, _) in zip(tokens, rows, strict=True)
        ]
    if body.get("post_sampling_probs"):
        top = [{"id": token, "prob": math.exp(score)} for token, score in rows[0][1][:depth]]
        reply["completion_probabilities"] = [{"id": tokens[0], "top_probs": top}]
    if not body.get("stream"):
        return reply
    state.history.add("abort")
    return (
        *({"content": text_of([token]), "tokens": [token], "stop": False} for token in tokens),
        reply | {"tokens": []},
    )


def message(body, text):
    """A forced call or a schema holds the text as a value. Otherwise the first eight letters are its reasoning."""
    if "tool_choice" in body:
        return {"tool_calls": [{"function": {"name": "paint", "arguments": OPENING + text + CLOSING}}]}
    if "response_format" in body:
        return {"content": OPENING + text + CLOSING}
    return {"reasoning_content": text[:8], "content": text[8:]}


def pieces(whole):
    """The deltas of a message, a letter each."""
    for name, value in whole.items():
        if name == "tool_calls":
            yield {name: [{"index": 0, "function": {"name": "paint"}}]}
            yield from ({name: [{"index": 0, "function": {"arguments": c}}]} for c in value[0]["function"]["arguments"])
        else:
            yield from ({name: letter} for letter in value)


def openai(state, body):
    chat = "messages" in body
    if (state.wrong == "picky" and 100 in body.get("logit_bias", {}).values()) or (state.wrong == "mute" and chat):
        return None
    prompt = list(("".join(turn["content"] for turn in body["messages"]) if chat else body["prompt"]).encode())
    choices, chunks, total = [], [], 0
    for index in range(body.get("n", 1)):
        tokens, text, rows, timings, stopped = generate(state, prompt, body.get("max_tokens", 16), body, index)
        ending = {"index": index, "finish_reason": "stop" if stopped else "length"}
        choices.append(ending | ({"message": message(body, text)} if chat else {"text": text}))
        if depth := body.get("top_logprobs" if chat else "logprobs"):
            choices[-1]["logprobs"] = {
                "tokens": [text_of([token]) for token in tokens],
                "token_logprobs": [dict(raw).get(token, -20) for token, (raw, _) in zip(tokens, rows, strict=True)],
                "top_logprobs": [{text_of([token]): score for token, score in raw[:depth]} for raw, _ in rows],
            }
        sent = text_of(tokens) + "x" * stopped if state.wrong == "leak" else text
        deltas = ({"delta": delta} for delta in pieces(message(body, sent))) if chat else ({"text": c} for c in sent)
        chunks += [*({"index": index, **delta} for delta in deltas), *([] if state.wrong == "endless" else [ending])]
        total += len(tokens) - (timings["draft_n_accepted"] if state.wrong == "usage" else 0)
    counts = {"usage": {"completion_tokens": total}, "timings": timings}
    if body.get("stream"):
        return (*({"choices": [chunk]} for chunk in chunks), {"choices": [], **counts})
    return {"choices": choices, **counts}


def answer(state, path, body):
    defaults = {"n_ctx": 32768, "params": dict.fromkeys(("temperature", "top_k", "top_p", "max_tokens", "novelty"))}
    routes = {
        "/props": lambda: {"total_slots": 8, "default_generation_settings": defaults},
        "/v1/models": lambda: {
            "data": [{"id": "mock", "meta": {"n_params": 1, "size": 4, "n_vocab": 256, "n_embd": 8}}]
        },
        "/lora-adapters": list,
        "/tokenize": lambda: {"tokens": list(body["content"].encode())},
        "/detokenize": lambda: {"content": text_of(body["tokens"])},
        "/completion": lambda: native(state, body),
        "/v1/completions": lambda: openai(state, body),
        "/v1/chat/completions": lambda: openai(state, body),
    }
    if path.endswith("action=erase"):
        state.caches.clear()
        state.history.add("erase")
        return {}
    return routes[path]() if path in routes else None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.serve({})

    def do_POST(self):
        self.serve(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def serve(self, body):
        state = self.server.state
        with state.lock:
            state.running += 1
        try:
            reply = answer(state, self.path, body)
        finally:
            with state.lock:
                state.running -= 1
        text = (
            "".join(f"data: {json.dumps(one)}\n\n" for one in reply) if isinstance(reply, tuple) else json.dumps(reply)
        )
        with contextlib.suppress(OSError):
            self.send_response(404 if reply is None else 200)
            self.end_headers()
            self.wfile.write(text.encode())


if __name__ == "__main__":
    port, drafts, wrong = sys.argv[1:]
    sys.setswitchinterval(1e-4)  # Requests that arrive together must run together, however brief they are.
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    server.state = State(int(drafts), wrong)
    server.serve_forever()
