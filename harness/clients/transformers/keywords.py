"""A request as keyword arguments of `generate`, and as a command that needs transformers alone."""

import json
from collections.abc import Mapping
from typing import Any

from specparity.engine.requests import Request, Tokens
from specparity.harness.clients.child import literal, python_command
from specparity.harness.clients.parameters import passed_on
from specparity.harness.core.verdicts import Unsupported


def keywords_of(request: Request, eos_tokens: Tokens, vocab_size: int) -> dict[str, Any]:
    sampling = request.sampling
    if sampling.frequency_penalty or sampling.presence_penalty:
        raise Unsupported("transformers has a repetition penalty only")
    stops = [*(() if request.ignore_eos else eos_tokens), *request.stop_tokens]
    if not stops and "exponential_decay_length_penalty" in dict(request.options):
        raise Unsupported("exponential_decay_length_penalty needs a token that stops the request")
    keywords: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "do_sample": not sampling.greedy,
        # None would fall back to the model's EOS, so name a token that cannot come.
        "eos_token_id": stops or [vocab_size],
        "pad_token_id": 0,
    }
    if not sampling.greedy:
        keywords |= {"temperature": float(sampling.temperature), "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    return keywords | passed_on(request, "transformers")


def options_for(word: int, next_word: int, eos_tokens: Tokens) -> dict[str, str]:
    """Options that change greedy output. The two tokens begin the answer to the first repetitive prompt."""
    options: dict[str, object] = {
        "no_repeat_ngram_size": 3,
        "encoder_no_repeat_ngram_size": 3,
        "bad_words_ids": [[word, next_word]],
        "suppress_tokens": [next_word],
        "begin_suppress_tokens": [word],
        "sequence_bias": [[[word, next_word], -20.0]],
    }
    if eos_tokens:
        options |= {"forced_eos_token_id": eos_tokens[0], "exponential_decay_length_penalty": [4, 2.0]}
    return {name: json.dumps(value) for name, value in options.items()}


def command(
    setup: Mapping[str, Any],
    request: Request,
    adapter: str | None,
    keywords: Mapping[str, Any],
    facts: Mapping[str, Any],
) -> str:
    """`setup` is what the worker was to load, and `facts` is what it says of that."""
    head = facts["head"]

    def model(name: str, loader: str = "M", **given: Any) -> str:
        dtype = "torch_dtype" if facts["version"].startswith("4.") else "dtype"
        rest = "".join(f", {key}={literal(value)}" for key, value in given.items())
        loaded = f"{loader}.from_pretrained({literal(name)}, {dtype}=torch.{setup['dtype']}{rest})"
        return f"{loaded}.to({literal(setup['device'])})"

    source = {name: literal(value) for name, value in keywords.items()}
    if "sequence_bias" in keywords:
        source["sequence_bias"] = repr({tuple(tokens): bias for tokens, bias in keywords["sequence_bias"]})
    if assistant := keywords.get("assistant_model"):
        source["assistant_model"] = "a"
        if facts["two_tokenizers"]:
            source["assistant_tokenizer"] = f"T.from_pretrained({literal(assistant)})"
    if "stop_strings" in source or "assistant_tokenizer" in source:
        source["tokenizer"] = f"T.from_pretrained({literal(setup['model'])})"
    arguments = ", ".join(f"{name}={value}" for name, value in source.items())
    lines = [
        "import torch",
        *([f"from transformers import {head['loader']}"] if "loader" in head else []),
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T, GenerationConfig",
        f"m = {model(setup['model'])}",
        "m.generation_config = GenerationConfig()",
        *([f"m._keys_to_ignore_on_load_unexpected = {literal(head['patterns'])}"] if "patterns" in head else []),
        *([f"a = {model(assistant, head.get('loader', 'M'), **head.get('keywords', {}))}"] if assistant else []),
        *([f"m.load_adapter({literal(adapter)})"] if adapter else []),
        f"x = torch.tensor([{list(request.prompt)}], device=m.device)",
        *([] if request.sampling.seed is None else [f"torch.manual_seed({request.sampling.seed})"]),
        f"y = m.generate(x, attention_mask=torch.ones_like(x), return_dict_in_generate=True, {arguments})",
        "print(y.sequences[0, x.shape[1]:].tolist())",
    ]
    return python_command(lines)
