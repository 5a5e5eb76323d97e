"""Stands in for your engine: greedy decoding with a draft model, and no KV cache. It knows nothing of specparity.

As a server: python my_engine.py --port 8000 --model FOLDER [--draft FOLDER --num-steps 3]
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


class Engine:
    def __init__(self, model, draft=None, num_steps=3):
        self.target, self.draft = load(model), load(draft) if draft else None
        self.num_steps = num_steps if draft else 0

    def info(self):
        return {"eos": self.target.config.eos_token_id, "num_steps": self.num_steps}

    def generate(self, prompt, max_tokens, stop_ids, top):
        rows, accepted = [logprobs(self.target, prompt)[-1]], []
        tokens = [int(rows[0].argmax())]
        while len(tokens) < max_tokens and not set(tokens) & set(stop_ids):
            drafts = []
            for _ in range(self.num_steps):
                drafts.append(int(logprobs(self.draft, prompt + tokens + drafts)[-1].argmax()))
            verified = logprobs(self.target, prompt + tokens + drafts)[-len(drafts) - 1 :]
            chosen = verified.argmax(-1).tolist()
            count = next((n for n, draft in enumerate(drafts) if draft != chosen[n]), len(drafts))
            accepted.append(count)
            tokens += chosen[: count + 1]
            rows += verified[: count + 1]
        end = min([max_tokens, *(n + 1 for n, token in enumerate(tokens) if token in stop_ids)])
        best = (row.topk(top) for row in rows[:end])
        return {
            "tokens": tokens[:end],
            "stopped": tokens[end - 1] in stop_ids,
            "logprobs": [float(row.max()) for row in rows[:end]],
            "top": [list(zip(ids.tolist(), values.tolist(), strict=True)) for values, ids in best],
            "accepted": accepted,
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):  # /health and /info
        self.reply(self.server.engine.info())

    def do_POST(self):  # /generate
        self.reply(self.server.engine.generate(**json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag, kind in {"--port": int, "--model": str, "--draft": str, "--num-steps": int}.items():
        parser.add_argument(flag, type=kind)
    args = parser.parse_args()
    server = Server(("127.0.0.1", args.port), Handler)
    server.engine = Engine(args.model, args.draft, args.num_steps or 3)
    server.serve_forever()
