"""How far the engine strays from the oracle in each dtype: `python -m benchmarks.noise [DEVICE [DTYPE...]]`."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from specparity.engine.settings import TARGETS, TREE_DRAFTERS
from specparity.harness.checks.drafts import expected_trees
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.checks.sameness import token_logits
from specparity.harness.inside import ReferenceSubject
from specparity.harness.options import Options
from specparity.harness.workloads import Workloads


def errors(run: Inquiry) -> Iterator[tuple[float, float, float]]:
    """For each request, its worst logit, cached value and draft logprob."""
    assert run.oracle and run.drafter
    for story in run.stories.values():
        (stay,) = story.stays
        assert stay.released
        routing = run.forced(stay)
        reading = run.oracle.read(story.tokens[:-1], story.adapter, routing)
        logits = np.abs(reading.logits[len(story.request.prompt) - 1 :] - token_logits(story)).max()
        caches = {"target": reading.kv, "draft": run.drafter.kv(story.tokens, story.adapter, routing)}
        kv = max(np.abs(caches[name] - held).max() for name, held in stay.released.kv.items())
        drafts = [0.0]
        for event, tree in expected_trees(run, story, stay):
            scores = dict(zip(tree.paths, tree.scores, strict=True))
            pairs = zip(event.tree.paths, event.tree.scores, strict=True)
            drafts += [abs(score - scores[path]) / len(path) for path, score in pairs if path and path in scores]
        yield logits, kv, max(drafts)


def main(device: str = "cpu", *dtypes: str) -> None:
    print("| dtype | backend | logit | cached value | draft logprob |\n| --- | --- | --- | --- | --- |")
    for backend in ("triton", "fused") if device == "cuda" else ("torch",):
        for dtype in dtypes or ("float32", "float16", "bfloat16"):
            subject = ReferenceSubject(Options(device=device, dtype=dtype, backend=backend))
            make = Workloads(subject.prompts, subject.adapter.describe(), subject.decode, "eagle")
            worst: list[tuple[float, float, float]] = []
            for target, drafter in zip(TARGETS, TREE_DRAFTERS, strict=True):
                settings = replace(subject.settings, target=target, drafter=drafter, topk=4)
                for workload in ("long", "concurrent", "toggle"):
                    worst += errors(Inquiry(subject, subject.adapter.run(settings, make[workload])))
            print(f"| {dtype} | {backend} |", " | ".join(f"{error:.2g}" for error in np.max(worst, 0)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
