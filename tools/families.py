"""Measure how sensitive each family's tiny models are, beside the bundled ones. It prints docs/families.md's table."""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from specparity.engine.requests import Tokens
from specparity.engine.settings import TreeShape
from specparity.golden.families.checkpoints import make
from specparity.harness.core.checkpoints import FAMILIES, MODELS
from specparity.harness.oracle import Oracle, accepted_per_step
from specparity.harness.oracle.checkpoint import CheckpointConfig
from specparity.harness.oracle.transformers_target import TransformersModel, cache_keyword, library
from specparity.harness.prompts.tiny import random_prompt

PROMPT, OUTPUT, STEPS = 12, 48, 4
Spoil = Callable[[list[Any], list[Any]], None]
"""Changes a cache's layers. It also gets the layers after other prompts."""


def one_entry(layers: list[Any], others: list[Any]) -> None:
    """The middle position of the first attention layer holds another request's key and value."""
    own, other = next(pair for pair in zip(layers, others, strict=True) if getattr(pair[0], "keys", None) is not None)
    own.keys[:, :, PROMPT // 2], own.values[:, :, PROMPT // 2] = (
        other.keys[:, :, PROMPT // 2],
        other.values[:, :, PROMPT // 2],
    )


def one_state(layers: list[Any], others: list[Any]) -> None:
    """The first layer has another request's recurrent state."""
    layers[0].recurrent_states = others[0].recurrent_states


@torch.inference_mode()
def greedy(model: TransformersModel, prompts: list[Tokens], spoil: Spoil | None = None) -> list[Tokens]:
    def step(tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        return model.model(tokens, use_cache=True, **{cache_keyword(model.model): cache}).logits[:, -1:].argmax(2)  # type: ignore[no-any-return]

    own, other = (library("this tool").DynamicCache(config=model.config) for _ in range(2))
    tokens = [step(torch.tensor(prompts), own)]
    if spoil:
        step(torch.tensor(prompts).roll(1, 0), other)
        spoil(own.layers, other.layers)
    while len(tokens) < OUTPUT + STEPS:
        tokens.append(step(tokens[-1], own))
    return list(map(tuple, torch.cat(tokens, 1).tolist()))


def cycles(output: Tokens) -> bool:
    """Whether its second half repeats with some period."""
    half = output[len(output) // 2 :]
    return any(half[period:] == half[:-period] for period in range(1, len(half) // 2 + 1))


def accepted(target: Path, kind: str, folder: Path, pairs: list[tuple[Tokens, Tokens]], wrong: bool) -> list[int]:
    """Each step's count. If `wrong`, the head reads the hidden states of another request."""
    oracle = Oracle(target, "float32")
    drafter, state, counts = oracle.drafter(kind, folder), oracle.target.state, list[int]()
    for (prompt, output), before in zip(pairs, pairs[-1:] + pairs, strict=False):
        other = sum(before, ())

        def states(tap: int, tokens: Tokens, *rest: Any, other: Tokens = other) -> torch.Tensor:
            return state(tap, other[: len(tokens)] if wrong else tokens, *rest)

        with patch.object(oracle.target, "state", states):
            counts += accepted_per_step(drafter, prompt, output, None, TreeShape.of(STEPS, 1), OUTPUT)
    return counts


@torch.inference_mode()
def error(model: TransformersModel, dtype: torch.dtype, sequences: list[Tokens]) -> float:
    """The largest error of a logit in 16 bits."""
    rounded = TransformersModel(model.stored, dtype, "cpu")
    exact, rough = (one.model(torch.tensor(sequences), use_cache=False).logits.float() for one in (model, rounded))
    return float((exact - rough).abs().max())


def measure(target: Path, drafters: dict[str, Path], count: int) -> dict[str, dict[str, float]]:
    """By drafter: the shares and errors of the table's columns. A column that does not apply is left out."""
    model = TransformersModel(CheckpointConfig.read(target / "config.json"), torch.float32, "cpu")
    prompts = [random_prompt(seed, PROMPT) for seed in range(count)]
    outputs = greedy(model, prompts)
    pairs, row = list(zip(prompts, outputs, strict=True)), {"cycles": fmean(map(cycles, outputs))}
    recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    for name, spoil in {"wrong KV entry": one_entry, **({"wrong state": one_state} if recurrent else {})}.items():
        row[name] = fmean(one != other for one, other in zip(outputs, greedy(model, prompts, spoil), strict=True))
    for dtype in (torch.float16, torch.bfloat16):
        row[str(dtype).removeprefix("torch.")] = error(model, dtype, [sum(pair, ()) for pair in pairs])
    rows = {}
    for kind, folder in drafters.items():
        right, wrong = (accepted(target, kind, folder, pairs, one) for one in (False, True))
        rates = {"first": fmean(map(bool, right)), "wrong hidden": fmean(map(bool, wrong))}
        rows[kind] = row | rates | {"four": fmean(count == STEPS for count in right)}
    return rows


def written(family: str, folder: Path) -> tuple[Path, dict[str, Path]]:
    for name, checkpoint in make(family, FAMILIES[family]).items():
        checkpoint.save(folder / name)
    return folder / "target", {
        kind: folder / (kind if (folder / kind).exists() else "target") for kind in FAMILIES[family]
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.families", description=__doc__)
    parser.add_argument("families", nargs="*", default=["bundled", *FAMILIES])
    parser.add_argument("--prompts", type=int, default=48)
    args = parser.parse_args()
    library("this tool").logging.set_verbosity_error()
    for family in args.families:
        with TemporaryDirectory() as folder:
            bundled = MODELS / "dense", {"eagle": MODELS / "eagle"}
            models = bundled if family == "bundled" else written(family, Path(folder))
            for kind, row in measure(*models, args.prompts).items():
                names = ("cycles", "wrong KV entry", "wrong state", "first", "wrong hidden", "four")
                shares = [f"{row[name]:.0%}" if name in row else "" for name in names]
                print(
                    "|", " | ".join((f"`{family}`", kind, *shares, f"{row['float16']:.2f}, {row['bfloat16']:.1f}")), "|"
                )


if __name__ == "__main__":
    main()
