"""Our own time and memory on a server at ten times the length: `python -m benchmarks.lengths`.

The oracle scores one output and grows its draft trees, as under `--oracle`. Against a baseline, the scorer and the
checks judge one output of a stand-in whose answers cost nothing.
"""

import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.scaling import usage, work
from specparity.engine.requests import Output, Request
from specparity.engine.settings import Settings
from specparity.harness.baseline.scorer import BaselineScorer
from specparity.harness.clients.calls import Call
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.client import Client, Connection
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.oracle import Oracle
from specparity.harness.prompts import FolderTokenizer
from specparity.harness.prompts.tiny import random_prompt

SIZES = ((1600, 200), (16000, 2000))
"""Tokens of the prompt and of the output."""


class Counting(Client):
    """Goes on counting from the prompt's last token."""

    def describe(self) -> EngineInfo:
        return EngineInfo("counting", "", "", frozenset({Feature.LOGPROBS}), "float32")

    def tokenizer(self) -> FolderTokenizer:
        return FolderTokenizer(MODELS / "dense")

    def generate(self, call: Call) -> Output:
        request = call.request
        tokens = tuple((request.prompt[-1] + 1 + n) % 256 for n in range(request.max_new_tokens))
        tops = tuple(tuple(((token + rank) % 256, -float(rank)) for rank in range(self.depth)) for token in tokens)
        return Output(tokens, "length", logprobs=(0.0,) * len(tokens), top_logprobs=tops)


def by_oracle() -> Callable[[Request], object]:
    oracle = Oracle(MODELS / "dense", "float32")
    drafter, shape = oracle.drafter("eagle", MODELS / "eagle"), Settings().shape

    def judge(request: Request) -> object:
        tokens, start = random_prompt(1, request.max_new_tokens), len(request.prompt)
        oracle.score(request, tokens, None)
        return drafter.trees(request.prompt + tokens, None, tuple(range(start, start + len(tokens))), shape)

    return judge


def by_baseline() -> Callable[[Request], object]:
    checked = CheckedClient(Counting(Connection("baseline")))
    scorer = BaselineScorer(lambda: checked)
    return lambda request: scorer.score(request, checked.generate(Call(request)).tokens, None)


def measure(make: Callable[[], Callable[[Request], object]], prompt: int, new: int) -> tuple[float, float]:
    """The seconds on the processor, and the growth of the peak in megabytes."""
    torch.set_num_threads(1)
    judge = make()
    judge(Request("warm", (5, 6), 4))
    before = usage()
    judge(Request("r", random_prompt(0, prompt), new))
    after = usage()
    seconds, grown = sum(after[:2]) - sum(before[:2]), after[2] - before[2]
    if make is by_baseline:  # It needs too little for the process's peak to show.
        tracemalloc.start()
        make()(Request("r", random_prompt(0, prompt), new))
        grown = tracemalloc.get_traced_memory()[1] / (1 << 20)
    return seconds, grown


def main() -> None:
    print(f"The model's work grows {work(1, sum(SIZES[1])) / work(1, sum(SIZES[0])):.0f} times.")
    for make in (by_baseline, by_oracle):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            short, long = (pool.submit(measure, make, *size).result() for size in SIZES)
        print(
            f"{make.__name__.replace('_', ' ')}: time {long[0] / short[0]:.1f} times, from {short[0]:.2f} s; "
            f"memory {long[1] / short[1]:.1f} times, from {short[1]:.0f} MB"
        )


if __name__ == "__main__":
    main()
