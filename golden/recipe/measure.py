"""Print how often each drafter is right on each target: python -m specparity.golden.recipe.measure DIR."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from specparity.engine.settings import TARGET_TRAITS
from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.golden.recipe.drafters import DRAFTERS, recipe
from specparity.golden.recipe.drafters.parts import STEPS, Sequences
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import Pass, generate, merged, run
from specparity.golden.recipe.layout import FIRST_WORD, VOCAB

TARGETS = tuple(TARGET_TRAITS)
PROMPT_LENGTH = 24


def sample(target: Checkpoint, requests: int, new_tokens: int) -> Sequences:
    prompts = Draw("prompts").integers(FIRST_WORD, VOCAB, requests, PROMPT_LENGTH)
    tokens = generate(target, prompts, new_tokens)
    return Sequences(target.weights, tokens, run(target, tokens))


def with_wrong_states(sequences: Sequences) -> Sequences:
    """Each request gets the hidden states of another."""
    seen = sequences.seen
    return replace(sequences, seen=Pass([s.roll(1, 0) for s in seen.states], seen.hidden.roll(1, 0), seen.logits))


def accepted(name: str, drafter: Checkpoint, sequences: Sequences) -> Tensor:
    """How many drafts are right in a row, from every generated token as the root."""
    roots = range(PROMPT_LENGTH, sequences.tokens.shape[1] - STEPS)
    chain = recipe(name).chain
    right = [chain(drafter, sequences, n) == sequences.tokens[:, n + 1 : n + 1 + STEPS] for n in roots]
    return torch.cat(right).cumprod(1).sum(1)


def lookup(tokens: list[int]) -> list[int]:
    """N-gram drafts: what followed the most recent occurrence of the longest suffix, of up to three tokens."""
    for size in (3, 2, 1):
        for stop in range(len(tokens) - 1, size - 1, -1):
            if tokens[stop - size : stop] == tokens[-size:]:
                return tokens[stop : stop + STEPS]
    return []


def accepted_by_lookup(sequences: Sequences) -> Tensor:
    """How many n-gram drafts are right in each step of a speculative run."""
    counts = []
    for tokens in sequences.tokens.tolist():
        known = PROMPT_LENGTH + 1
        while known + STEPS <= len(tokens):
            drafts = lookup(tokens[:known])
            counts.append(next((i for i, draft in enumerate(drafts) if draft != tokens[known + i]), len(drafts)))
            known += counts[-1] + 1
    return torch.tensor(counts)


def distinct_share(sequences: Sequences) -> Tensor:
    """For each output, the share of its 4-grams that are distinct."""
    grams = sequences.tokens[:, PROMPT_LENGTH:].unfold(1, 4, 1).tolist()
    return torch.tensor([len(set(map(tuple, row))) / len(row) for row in grams])


def _depths(counts: Tensor) -> str:
    return " / ".join(f"{100 * (counts > depth).float().mean():.0f}" for depth in range(STEPS))


def _print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder
    drafters = {name: Checkpoint.load(folder / name) for name in DRAFTERS}

    def report(label: str, sequences: Sequences) -> None:
        cells = [_depths(accepted(name, drafter, sequences)) for name, drafter in drafters.items()]
        _print_row([label, *cells, _depths(accepted_by_lookup(sequences))])

    _print_row(["Target", *DRAFTERS, "ngram"])
    _print_row(["---"] * (len(DRAFTERS) + 2))
    for name in TARGETS:
        target = Checkpoint.load(folder / name)
        plain = sample(target, 24, 48)
        report(name, plain)
        if name == "dense":
            report("dense, wrong hidden states", with_wrong_states(plain))
        for adapter in ("lora_a", "lora_b", "lora_repeat") if name == "dense" else ("lora_repeat",):
            report(f"{name} + {adapter}", sample(merged(target, Checkpoint.load(folder / adapter)), 24, 48))


if __name__ == "__main__":
    main()
