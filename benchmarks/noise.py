"""How far the engine strays from the oracle in each dtype: `python -m benchmarks.noise [DEVICE [DTYPE...]]`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from specparity.engine.settings import DRAFTER_TRAITS, TARGETS
from specparity.harness.checks.asserts.same import token_logits
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.checks.model.drafts import expected_trees
from specparity.harness.core.options import Options
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.workloads import Workloads

DRAFTERS = tuple(name for name, traits in DRAFTER_TRAITS.items() if traits.bundled and traits.checkpoint)


def errors(run: JudgedRun) -> Iterator[tuple[float, float, float]]:
    """For each request, its worst error in a logit, in a cached value, and between the scores of two draft nodes."""
    assert run.oracle and run.drafter
    for story in run.stories.values():
        (admission,) = story.admissions
        assert admission.released
        routing = run.forced(admission)
        reading = run.oracle.read(story.tokens[:-1], story.adapter, routing)
        logits = np.abs(reading.logits[len(story.request.prompt) - 1 :] - token_logits(story)).max()
        caches = {"target": reading.kv, "draft": run.drafter.kv(story.tokens, story.adapter, routing)}
        kv = max(np.abs(caches[name] - held).max() for name, held in admission.released.kv.items())
        drafts = [0.0]
        for event, tree in expected_trees(run, story, admission):
            scores = dict(zip(tree.paths, tree.scores, strict=True))
            pairs = zip(event.tree.paths, event.tree.scores, strict=True)
            drafts.append(np.ptp([score - scores[path] for path, score in pairs if path in scores]))
        yield logits, kv, max(drafts)


def main(device: str = "cpu", *dtypes: str) -> None:
    print("| dtype | backend | logit | cached value |", " | ".join(DRAFTERS), "|")
    print("| --- " * (4 + len(DRAFTERS)) + "|")
    for backend in ("triton", "fused") if device == "cuda" else ("torch",):
        for dtype in dtypes or ("float32", "float16", "bfloat16"):
            subject = reference_subject(Options(device=device, dtype=dtype, backend=backend))
            make = Workloads(subject.prompts, subject.driver.describe(), subject.decode, "eagle")
            worst = []
            for target, drafter in zip_longest((*TARGETS, "moe", "hybrid"), DRAFTERS, fillvalue="dense"):
                topk = 4 if DRAFTER_TRAITS[drafter].trees else 1
                settings = replace(subject.settings, target=target, drafter=drafter, topk=topk)
                runs = (subject.driver.run(settings, make[name]) for name in ("long", "concurrent", "toggle"))
                worst.append(np.max([one for run in runs for one in errors(JudgedRun(subject, run))], 0))
            row = (*np.max(worst, 0)[:2], *(one[2] for one in worst))
            print(f"| {dtype} | {backend} |", " | ".join(f"{error:.2g}" for error in row), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
