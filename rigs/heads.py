"""transformers' own MTP and DFlash on the tiny families, in the installed release."""

import json
from collections.abc import Iterator
from functools import partial

from rigs.trial import BROKEN, GREEN, RigRun, Runner, expect, expect_pass
from specparity.harness.commands.models import write_ready

HEADS = {"deepseek_v3": "mtp", "glm4_moe": "mtp", "qwen3": "dflash"}
STOP_STRING = "test_stop_inside_an_accepted_run[stop=string]"
"""Red with every drafter of transformers: huggingface/transformers#48039."""


def judged(runner: Runner, family: str) -> None:
    folder = runner.kit.made(f"family-{family}", partial(write_ready, family=family))
    if HEADS[family] == "mtp":
        draft, args = folder / "target", json.dumps({"use_mtp": True})
    else:
        draft = folder / "dflash"
        args = json.dumps({"speculation_type": "dflash", "assistant_model": str(draft)})
    flags = "--engine=transformers", f"--model={folder / 'target'}", f"--candidate-args={args}"
    counted = runner.run(*flags, "--oracle", f"--draft={draft}", "test_alone")
    expect_pass(counted)
    expect(counted.having(GREEN), "the counts by step must be the oracle's")
    red = runner.run(*flags, *runner.select(STOP_STRING)).having(BROKEN)
    expect([name.partition("::")[2] for name in red] == [STOP_STRING], f"only {STOP_STRING} must be red: {sorted(red)}")


def trials() -> Iterator[RigRun]:
    for family, head in HEADS.items():
        yield RigRun(f"transformers-{head}-{family}", partial(judged, family=family))
