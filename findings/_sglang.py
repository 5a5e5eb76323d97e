"""What the scripts for SGLang share."""

import math
import random
import re
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from findings.common import DidNotStart, Server, serve

DFLASH = "--speculative-algorithm DFLASH --speculative-draft-model-path dflash"
EAGER = "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled"
_SMALL = "--dtype float16 --attention-backend triton --context-length 512 --max-running-requests 9"
_NOISE = 0.1
"""Two ways to one logprob differ by far less in float16."""


def sglang(model: str, flags: str = "", graphs: str = EAGER, **env: str) -> AbstractContextManager[Server]:
    return serve(
        f"sglang serve --model-path {model} {_SMALL} --max-total-tokens 4096 {graphs} {flags}", "/ready", **env
    )


def qwen3_5(graphs: str = EAGER) -> AbstractContextManager[Server]:
    """The tiny hybrid with its MTP head. It saves a state every 64 tokens."""
    states = "--max-mamba-cache-size 64 --mamba-track-interval 64 --linear-attn-prefill-backend triton"
    return sglang("target", f"{states} {drafter('NEXTN')}", graphs, SGLANG_MAMBA_CONV_DTYPE="float16")


def drafter(algorithm: str, model: str = "", steps: int = 3, topk: int = 1, nodes: int = 4) -> str:
    path = f" --speculative-draft-model-path {model}" if model else ""
    shape = f"--speculative-num-steps {steps} --speculative-eagle-topk {topk} --speculative-num-draft-tokens {nodes}"
    return f"--speculative-algorithm {algorithm}{path} {shape}"


def tokens(count: int, seed: int = 0) -> list[int]:
    draw = random.Random(seed)
    return [3 + int(253 * draw.random()) for _ in range(count)]


def request(prompt: list[int], count: int, sampling: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
    """For `count` greedy tokens, without a cache hit, unless the arguments say otherwise."""
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True} | (sampling or {})
    return {"input_ids": prompt, "sampling_params": params, "cache_salt": uuid.uuid4().hex} | fields


def generate(
    server: Server, prompt: list[int], count: int, sampling: dict[str, Any] | None = None, **fields: Any
) -> dict[str, Any]:
    """The reply, with the fields of its `meta_info` beside the others."""
    reply = server.post("/generate", **request(prompt, count, sampling, **fields))
    return dict(reply | reply["meta_info"])


def outcome(model: str, flags: str, body: dict[str, Any]) -> str:
    """`answered`, or the first exception in the log of a server that failed at this request or at its own warm-up."""
    try:
        with sglang(model, flags) as server:
            if server.outcome("/generate", **body) == "answered":
                return "answered"
            log = server.log.read_text(errors="replace")
    except DidNotStart as error:
        log = str(error)
    raised = re.search(
        r"Scheduler hit an exception.*?^([\w.]+(Error|Exception)\b[^\n]*)", log, re.DOTALL | re.MULTILINE
    )
    if raised is None:
        raise RuntimeError(log[-4000:])
    return raised[1]


def accepted(server: Server, prompt: list[int], count: int, **fields: Any) -> list[int]:
    """How many steps accepted no draft, one draft and so on."""
    return list(generate(server, prompt, count, **fields)["spec_correct_drafts_histogram"])


def wrong_logprobs(server: Server, prompt: list[int], count: int) -> tuple[list[float], list[float]]:
    """The logprobs that a prefill gives the output's tokens, and those that came with them, where the two differ."""
    reply = generate(server, prompt, count, return_logprob=True)
    again = generate(server, prompt + reply["output_ids"], 1, return_logprob=True, logprob_start_len=0)
    pairs = zip(again["input_token_logprobs"][-count:], reply["output_token_logprobs"], strict=True)
    wrong = [(round(right[0], 2), round(came[0], 2)) for right, came in pairs if abs(right[0] - came[0]) > _NOISE]
    return [right for right, _ in wrong], [came for _, came in wrong]


def teach_a_fork(server: Server, prompt: list[int], answer: list[int]) -> None:
    """Forks NGRAM's first tree for this prompt: the longest match drafts a wrong token, and the shortest the answer."""
    server.text("/flush_cache?timeout=60")
    generate(server, [*prompt, answer[0], answer[1] ^ 1], 2)
    generate(server, answer, 2)


def nearest(states: list[list[float]], among: list[list[float]]) -> list[int | None]:
    """For each hidden state, the index of the one that it equals but for rounding."""
    return [next((i for i, other in enumerate(among) if _close(state, other)), None) for state in states]


def _close(one: list[float], other: list[float]) -> bool:
    return len(one) == len(other) and math.dist(one, other) < 0.02 * math.hypot(*other)


def stopped(stops: Callable[[list[int], list[str]], dict[str, Any]]) -> tuple[list[str], list[str]]:
    """The texts without and with speculation, for the stops that are made of each two tokens of the greedy answer."""
    prompt = tokens(8)

    def texts(server: Server) -> list[str]:
        answer = generate(server, prompt, 8, return_logprob=True, return_text_in_logprobs=True)
        _, ids, pieces = map(list, zip(*answer["output_token_logprobs"], strict=True))
        cases = [stops(ids[at : at + 2], pieces[at : at + 2]) | {"ignore_eos": False} for at in range(1, 7)]
        return [generate(server, prompt, 8, case)["text"] for case in cases]

    with sglang("dense") as server:
        plain = texts(server)
    with sglang("dense", drafter("EAGLE", "sglang/eagle")) as server:
        return plain, texts(server)
