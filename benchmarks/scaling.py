"""Time and memory of a judged run at ten times the requests and the context: `python -m benchmarks.scaling`."""

import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import torch

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.harness.core.options import Options
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.prompts.tiny import random_prompt

REQUESTS, CONTEXT, NEW_TOKENS = 8, 80, 40
SIZES = {
    "usual": (REQUESTS, CONTEXT),
    "10 x requests": (10 * REQUESTS, CONTEXT),
    "10 x context": (REQUESTS, 10 * CONTEXT),
}
_WEIGHTS, _PER_KEY = 820_000, 2 * 4 * 256
"""Multiplications for one token of the dense target: by its weights, and for each key that it attends to."""


def work(requests: int, context: int) -> float:
    """The multiplications of one teacher-forced pass over every request."""
    return requests * context * (_WEIGHTS + _PER_KEY * context / 2)


def scenario(requests: int, context: int, number: int) -> Scenario:
    prompts = (random_prompt(number * requests + n, context - NEW_TOKENS) for n in range(requests))
    return Scenario.together(*(Request(str(n), one, NEW_TOKENS, ignore_eos=True) for n, one in enumerate(prompts)))


def usage() -> tuple[float, float, float]:
    """This process's seconds on the processor, in its own code and in the system's, and its peak megabytes."""
    used = resource.getrusage(resource.RUSAGE_SELF)
    return used.ru_utime, used.ru_stime, used.ru_maxrss / 1024


def measure(requests: int, context: int) -> tuple[float, float, float]:
    """What the engine, the oracle and the checks add to `usage`."""
    torch.set_num_threads(1)
    runner = CaseRunner(reference_subject(Options()))
    settings = replace(runner.subject.settings, topk=4, page_size=4)
    runner.judged(settings, Scenario.together(Request("warm", (5,), 4)))
    user, system, megabytes = usage()
    runner.judged(settings, scenario(requests, context, 0))
    grown = usage()[2] - megabytes
    # A short run is repeated on other prompts, so that every size is timed for about as long.
    runs = 10 if (requests, context) == SIZES["usual"] else 1
    for number in range(1, runs):
        runner.judged(settings, scenario(requests, context, number))
    return (usage()[0] - user) / runs, (usage()[1] - system) / runs, grown


def main() -> None:
    print("| Size | User s | System s | MB | Work / usual | Time / usual | Memory / usual |\n" + "| --- " * 7 + "|")
    # Side by side, because a shared machine's speed drifts by more than the effect that is looked for.
    with ProcessPoolExecutor(len(SIZES), get_context("spawn"), max_tasks_per_child=1) as pool:
        running = {name: pool.submit(measure, *size) for name, size in SIZES.items()}
        results = {name: future.result() for name, future in running.items()}
    totals = {name: (work(*SIZES[name]), user + system, grown) for name, (user, system, grown) in results.items()}
    for name, (user, system, grown) in results.items():
        ratios = " | ".join(f"{value / usual:.1f}" for value, usual in zip(totals[name], totals["usual"], strict=True))
        print(f"| {name} | {user:.2f} | {system:.2f} | {grown:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
