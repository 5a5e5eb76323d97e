"""A request as arguments of mlx-lm's functions, and as a command that needs mlx-lm alone."""

import json
from collections.abc import Mapping
from typing import Any

from specparity.engine.requests import Request, Tokens
from specparity.harness.clients.child import literal, python_command
from specparity.harness.core.verdicts import Unsupported


def options_for(favoured: Tokens) -> dict[str, str]:
    """Arguments of `make_logits_processors` that change greedy output. The context still decides among `favoured`."""
    bias = [[token, 20.0] for token in dict.fromkeys(favoured)]
    options = {"logit_bias": bias, "presence_penalty": 8.0, "frequency_penalty": 4.0}
    return {name: json.dumps(value) for name, value in options.items()}


def keywords_of(request: Request, args: Mapping[str, Any], eos_tokens: Tokens, vocab_size: int) -> dict[str, Any]:
    sampling = request.sampling
    if sampling.frequency_penalty or sampling.presence_penalty:
        raise Unsupported("mlx-lm's frequency and presence penalties count the prompt, so they are judged as options")
    processors = {name: json.loads(value) for name, value in request.options}
    if sampling.repetition_penalty != 1:
        whole = len(request.prompt) + request.max_new_tokens
        processors |= {"repetition_penalty": sampling.repetition_penalty, "repetition_context_size": whole}
    top_k = sampling.top_k if sampling.top_k and sampling.top_k < vocab_size else None
    return {
        "generate": {**args, "max_tokens": request.max_new_tokens},
        "stops": [*(() if request.ignore_eos else eos_tokens), *request.stop_tokens],
        "sampler": {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p},
        "processors": processors,
        "seed": sampling.seed,
    }


def command(model: str, dtype: str, prompt: Tokens, keywords: Mapping[str, Any]) -> str:
    source = {name: literal(value) for name, value in keywords["generate"].items()}
    lines = [
        "import mlx.core as mx, mlx.nn as nn",
        "from mlx_lm import load, sample_utils as S, stream_generate",
        f"m, t = load({literal(model)})",
        f"m.set_dtype(mx.{dtype})",
        f"t.eos_token_ids = {keywords['stops']}",
    ]
    if "draft_model" in source:
        lines += [f"d = load({source['draft_model']})[0]", f"d.set_dtype(mx.{dtype})"]
        source["draft_model"] = "d"
    if processors := dict(keywords["processors"]):
        if "logit_bias" in processors:
            processors["logit_bias"] = dict(processors["logit_bias"])
        source["logits_processors"] = f"S.make_logits_processors(**{literal(processors)})"
    if (sampler := keywords["sampler"])["temperature"]:
        kept = f"S.apply_top_k(x, {sampler['top_k']})" if sampler["top_k"] else "x"
        draw = f"S.make_sampler(1.0, {sampler['top_p']})"
        source["sampler"] = f"lambda x: {draw}(nn.log_softmax({kept} / {sampler['temperature']}))"
    if keywords["seed"] is not None:
        lines.append(f"mx.random.seed({keywords['seed']})")
    arguments = ", ".join(f"{name}={value}" for name, value in source.items())
    return python_command([*lines, f"print([r.token for r in stream_generate(m, t, {list(prompt)}, {arguments})])"])
