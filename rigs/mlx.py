"""mlx-lm on a tiny Gemma: the release's own bugs must be found with no prompts given, and a mended copy must pass."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from rigs.kit import Kit, run
from rigs.trial import BROKEN, GREEN, RigRun, Runner, expect, expect_pass
from specparity.golden.families.checkpoints import make
from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.harness import Call, Connection, Request, Sampling
from specparity.harness.clients.mlx.client import MlxClient
from specparity.harness.core.checkpoints import MODELS

VERSION = "0.32.2"
WINDOW, CONTEXT = 1024, 2048
DRAFT_LAYERS = 3
SEEDS = range(10)
PAST_THE_WINDOW = ("test_long_prompt", "test_around_each_boundary")
PENALTIES = "test_penalties_count_accepted_drafts[penalty=repetition]"
AGAINST_THE_ORACLE = ("test_alone", "test_speculation_matches_plain", "test_stops.py")
Edit = tuple[str, str, str]
"""A file of mlx-lm, a text that it holds once, and the text to put there."""
TRIMS: tuple[Edit, ...] = (
    (
        "generate.py",
        "        trim_prompt_cache(model_cache, num_draft - num_accept)\n",
        "        for layer in model_cache if num_draft > num_accept else ():\n"
        "            layer.trim(num_draft - num_accept)\n",
    ),
)
"""A verify pass leaves a rotating cache in order, with its whole window before the drafts, so it can be trimmed."""
READS_THE_PROMPT: tuple[Edit, ...] = (
    (
        "generate.py",
        "    y = prompt.astype(mx.uint32)\n    prev_tokens = None\n",
        "    y = prompt.astype(mx.uint32)\n    prev_tokens = y[:-1] if logits_processors else None\n",
    ),
)
"""The logits processors get the whole prompt, as they do without a draft model."""


def write_gemma(folder: Path) -> None:
    """The `gemma4` family's target with a real model's window. Its first layers, with no window, are the drafter."""
    target = make("gemma4", ())["target"]
    target = replace(target, config=target.config | {"sliding_window": WINDOW, "max_position_embeddings": CONTEXT})
    fewer = {"num_hidden_layers": DRAFT_LAYERS, "layer_types": target.config["layer_types"][:DRAFT_LAYERS]}
    config = target.config | fewer | {"sliding_window": 2 * CONTEXT}
    weights = {name: one for name, one in target.weights.items() if f".layers.{DRAFT_LAYERS}." not in name}
    for name, checkpoint in {"target": target, "draft": Checkpoint(config, weights)}.items():
        checkpoint.save(folder / name)
        for file in (MODELS / "dense").glob("tokenizer*"):
            shutil.copyfile(file, folder / name / file.name)


def mended(runner: Runner, edits: tuple[Edit, ...]) -> Path:
    """A folder for PYTHONPATH in which mlx-lm is an edited copy, and all else links to the release."""
    release, folder = runner.kit.mlx_lm(VERSION), runner.reports / "mended"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(release / "mlx_lm", folder / "mlx_lm")
    for path in release.iterdir():
        if path.name != "mlx_lm":
            (folder / path.name).symlink_to(path)
    for name, old, new in edits:
        source = (file := folder / "mlx_lm" / name).read_text(encoding="utf-8")
        expect(source.count(old) == 1, f"{name} must hold the text to be mended once: {old!r}")
        file.write_text(source.replace(old, new), encoding="utf-8")
    return folder


def flags(target: Path, draft: Path) -> tuple[str, ...]:
    args = {"draft_model": str(draft), "num_draft_tokens": 3}
    return "--engine=mlx", f"--model={target}", f"--candidate-args={json.dumps(args)}"


def gemma(kit: Kit) -> tuple[str, ...]:
    folder = kit.made(f"gemma4-window-{WINDOW}", write_gemma)
    return flags(folder / "target", folder / "draft")


def caught(runner: Runner, edits: tuple[Edit, ...], cases: tuple[str, ...], may_fail: tuple[str, ...]) -> None:
    """After these edits `cases` must fail, and beside them only those that `may_fail`."""
    outcome = runner.run(*gemma(runner.kit), *runner.select(*cases), python_path=mended(runner, edits))
    for case in cases:
        expect(any(case in name for name in outcome.having(("failed",))), f"{case} must fail")
    strays = sorted(name for name in outcome.having(BROKEN) if not any(one in name for one in (*cases, *may_fail)))
    expect(not strays, f"no other case may be red: {strays}")


def correct(runner: Runner, seeds: range) -> None:
    library, cases = mended(runner, TRIMS + READS_THE_PROMPT), (*PAST_THE_WINDOW, PENALTIES)
    for seed in seeds:
        outcome = runner.run(*gemma(runner.kit), f"--seed={seed}", *runner.select(*cases), python_path=library)
        expect_pass(outcome)
        expect(all(any(case in name for name in outcome.having(GREEN)) for case in cases), f"{cases} must be judged")


def counts(runner: Runner) -> None:
    """The release as it is, on the bundled Llamas: its tokens and its counts by step are the oracle's."""
    target, draft = MODELS / "dense", MODELS / "draft_model"
    oracle = ("--oracle", f"--draft={draft}", *AGAINST_THE_ORACLE)
    outcome = runner.run(*flags(target, draft), *oracle, python_path=runner.kit.mlx_lm(VERSION))
    expect_pass(outcome)
    expect(any("test_alone" in name for name in outcome.having(GREEN)), "the counts must be judged")


def commands(runner: Runner) -> None:
    """The command that a failure would print gives the tokens that the client got."""
    greedy = Request("r", tuple(range(40, 50)), 12, ignore_eos=True)
    requests = (
        greedy,
        replace(greedy, sampling=Sampling(2.0, top_k=20, top_p=0.9, seed=1, repetition_penalty=1.5)),
        replace(greedy, options=(("logit_bias", "[[7, 20.0], [9, 20.0]]"),)),
    )
    connection = Connection(model=str(MODELS / "dense"), args={"draft_model": str(MODELS / "draft_model")})
    library = {"PYTHONPATH": str(runner.kit.mlx_lm(VERSION))}
    with patch.dict(os.environ, library), closing(MlxClient(connection)) as client:
        client.describe()
        for request in requests:
            output = client.generate(Call(request))
            printed = run(sys.executable, *shlex.split(output.reproduce or "")[1:])
            expect(tuple(json.loads(printed)) == output.tokens, f"{output.reproduce} must print {output.tokens}")


def trials() -> Iterator[RigRun]:
    yield RigRun("mlx-window", partial(caught, edits=(), cases=PAST_THE_WINDOW, may_fail=("test_lengths", PENALTIES)))
    yield RigRun("mlx-penalties", partial(caught, edits=TRIMS, cases=(PENALTIES,), may_fail=()))
    yield RigRun("mlx-mended", partial(correct, seeds=SEEDS[:1]))
    yield RigRun("mlx-mended-nine-more", partial(correct, seeds=SEEDS[1:]))
    yield RigRun("mlx-counts", counts)
    yield RigRun("mlx-commands", commands)
