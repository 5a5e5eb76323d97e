"""What the scripts for transformers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = [*range(10, 30), *range(10, 16)]
"""Its end repeats its beginning, so prompt lookup drafts at once."""


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def drafter(name: str, drafts: int = 4) -> Any:
    """An assistant that drafts this many tokens a step, however unsure it is."""
    model = load(name)
    model.generation_config.update(num_assistant_tokens=drafts, assistant_confidence_threshold=0.0)
    return model


def tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name)


def other_vocabulary() -> dict[str, Any]:
    """Arguments of `generate` for the tiny Llama's draft model, with one token that the target lacks."""
    assistant, wider = drafter("draft_model"), tokenizer("dense")
    wider.add_tokens(["<extra>"])
    assistant.resize_token_embeddings(len(wider), mean_resizing=False)
    return {"assistant_model": assistant, "tokenizer": tokenizer("dense"), "assistant_tokenizer": wider}


def output(model: Any, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> Any:
    """All that `generate` returns for `count` greedy tokens, unless the keywords say otherwise."""
    ids, never = torch.tensor([prompt], dtype=torch.long), model.config.vocab_size
    keywords = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": never} | keywords
    return model.generate(ids, max_new_tokens=count, pad_token_id=0, return_dict_in_generate=True, **keywords)


def tokens(model: Any, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> list[int]:
    return list(output(model, prompt, count, **keywords).sequences[0, len(prompt) :].tolist())


def outcome(model: Any, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> list[int] | str:
    """The new tokens, or the exception."""
    try:
        return tokens(model, prompt, count, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@contextmanager
def passes(model: Any) -> Iterator[list[dict[str, Any]]]:
    """Collects the arguments of each forward pass."""
    seen: list[dict[str, Any]] = []
    with model.register_forward_pre_hook(lambda _, __, keywords: seen.append(keywords), with_kwargs=True):
        yield seen


def count_passes(model: Any, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> str:
    torch.manual_seed(0)
    with passes(model) as seen:
        return f"{len(tokens(model, prompt, count, **keywords))} tokens in {len(seen)} passes of the target"


def shares(model: Any, prompt: list[int], position: int, **keywords: Any) -> tuple[str, str]:
    """How often the likeliest token is drawn at this position, without and with the keywords.

    Earlier tokens are forced to the greedy ones. Shares within four standard errors are given as equal.
    """
    draws, greedy = 300, tokens(model, prompt, position + 1)

    def allowed(_: int, ids: torch.Tensor) -> list[int]:
        done = len(ids) - len(prompt)
        return [greedy[done]] if done < position else list(range(model.config.vocab_size))

    def share(**given: Any) -> float:
        given |= {"do_sample": True, "top_k": 0, "prefix_allowed_tokens_fn": allowed if position else None}
        return fmean(tokens(model, prompt, position + 2, **given)[position] == greedy[-1] for _ in range(draws))

    torch.manual_seed(0)
    plain, drafted = share(), share(**keywords)
    if abs(plain - drafted) < 4 * (0.5 / draws) ** 0.5:
        drafted = plain
    return f"token {greedy[-1]} in {plain:.0%} of samples", f"token {greedy[-1]} in {drafted:.0%} of samples"
