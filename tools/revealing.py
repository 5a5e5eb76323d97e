"""Choose the bundled models' `revealing` prompts: those whose counts the most faults change, and that run deepest.

It prints the value of `_REVEALING` in harness/prompts/tiny.py.
"""

from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from itertools import product

from specparity.engine.requests import Output, Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.core.hardware import use_one_thread
from specparity.harness.core.verdicts import EngineError, Phase
from specparity.harness.drivers.reference.as_server import AsServerDriver
from specparity.harness.faults.definition import Fault
from specparity.harness.faults.planting import catalogue, planted
from specparity.harness.prompts.tiny import random_prompt

CANDIDATES = list(product(range(1000, 1060), (2, 3, 5, 9, 14, 21)))
"""Seeds and lengths."""
NEW_TOKENS, DEEPEST, KEPT = 24, 64, 8
TREE = Settings(topk=4, num_steps=5, num_draft_tokens=16, prefix_cache=False, max_num_seqs=32)
BUSY = replace(TREE, graphs=True, graph_sizes=(8,), max_num_seqs=7, overlap=True, chunk_size=4, page_size=4)


def outputs(settings: Settings, prompts: list[tuple[int, int]], fault: str | None = None) -> list[Output]:
    requests = [Request(str(one), random_prompt(*one), NEW_TOKENS, ignore_eos=True) for one in prompts]
    with closing(AsServerDriver()) as engine, planted([fault] if fault else []):
        return list(engine.run(settings, Scenario.together(*requests)).outputs.values())


def deep_runs(output: Output) -> int:
    assert output.acceptance and output.acceptance.histogram
    return sum(output.acceptance.histogram[4:])


def main() -> None:
    use_one_thread()
    depth: Counter[tuple[int, int]] = Counter()
    for drafter in ("eagle", "draft_model"):
        for prompt, output in zip(CANDIDATES, outputs(replace(TREE, drafter=drafter), CANDIDATES), strict=True):
            depth[prompt] += deep_runs(output)
    prompts = [prompt for prompt, _ in depth.most_common(DEEPEST)]
    exposed: Counter[tuple[int, int]] = Counter()
    clean = outputs(BUSY, prompts)
    for name, fault in catalogue().items():
        if isinstance(fault, Fault) and fault.phase in (Phase.DRAFT, Phase.DRAFT_EXTEND):
            with suppress(EngineError):
                pairs = zip(prompts, clean, outputs(BUSY, prompts, name), strict=True)
                exposed.update(prompt for prompt, right, wrong in pairs if right.acceptance != wrong.acceptance)
    best = sorted(prompts, key=lambda prompt: (exposed[prompt], depth[prompt]), reverse=True)[:KEPT]
    for name, group in {"all candidates": CANDIDATES, "the deepest": prompts, "kept": best}.items():
        faults = f", {sum(exposed[one] for one in group) / len(group):.1f} faults" if group is not CANDIDATES else ""
        print(f"{name}: {sum(depth[one] for one in group) / len(group):.1f} deep runs{faults} a prompt")
    print(tuple(best))


if __name__ == "__main__":
    main()
