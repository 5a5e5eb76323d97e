"""The bodies and replies of `/completion`."""

import json
import math
from typing import Any

from specparity.engine.requests import Acceptance, FinishReason, Output, Request
from specparity.harness.adapters.calls import Row

_FINISH_REASONS: dict[str, FinishReason] = {"eos": "stop", "word": "stop", "limit": "length"}


def completion(request: Request) -> dict[str, Any]:
    """Names every sampler that runs, so that the server's defaults play no part."""
    sampling = request.sampling
    body: dict[str, Any] = {
        "prompt": request.prompt,
        "n_predict": request.max_new_tokens,
        "return_tokens": True,
        "samplers": ["temperature"],
        "temperature": sampling.temperature,
        "mirostat": 0,
        "dynatemp_range": 0,
        "ignore_eos": request.ignore_eos,
    }
    if not sampling.greedy:
        body["samplers"] += ["top_k", "top_p"]
        body |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    if sampling.seed is not None:
        body["seed"] = sampling.seed % (2**32 - 1)  # the largest value asks for a random seed
    if any(name.startswith("dry_") for name, _ in request.options):
        body["samplers"].insert(0, "dry")
    if sampling.penalized:
        body["samplers"].insert(0, "penalties")
        body |= {
            "repeat_last_n": len(request.prompt) + request.max_new_tokens,  # newer builds refuse -1
            "repeat_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
        }
    if request.stop_strings:
        body["stop"] = request.stop_strings
    if request.logprobs is not None:
        body["n_probs"] = max(request.logprobs, 1)
    return body | {name: json.loads(value) for name, value in request.options}


def output(request: Request, reply: dict[str, Any], reproduce: str) -> Output:
    tokens, timings = tuple(reply["tokens"]), reply["timings"]
    rows = _rows(reply, tokens) if request.logprobs is not None else None
    return Output(
        tokens,
        _FINISH_REASONS[reply["stop_type"]],
        reply["content"],
        logprobs=None if rows is None else tuple(row.get("logprob") for row in rows),
        top_logprobs=None if rows is None else tuple(top(row)[: request.logprobs] for row in rows),
        cached_tokens=timings.get("cache_n"),
        acceptance=acceptance(timings),
        reproduce=reproduce,
    )


def acceptance(timings: dict[str, Any]) -> Acceptance:
    return Acceptance(timings.get("draft_n_accepted", 0), timings.get("draft_n", 0))


def top(row: dict[str, Any]) -> Row:
    """The logprobs of a row, which holds probabilities when they were asked for after sampling."""
    logprobs = [(entry["id"], entry["logprob"]) for entry in row.get("top_logprobs", ())]
    return (*logprobs, *((e["id"], math.log(e["prob"])) for e in row.get("top_probs", ()) if e["prob"] > 0))


def _rows(reply: dict[str, Any], tokens: tuple[int, ...]) -> list[dict[str, Any]]:
    """One row a token, empty where the server shows nothing.

    It leaves out the rows of unfinished characters, and under speculation sends placeholders with no top list.
    """
    rows = []
    for token, row in zip(tokens, reply.get("completion_probabilities", ()), strict=False):
        if row["id"] != token:
            break
        rows.append(row if row["top_logprobs"] else {})
    return rows + [{}] * (len(tokens) - len(rows))
