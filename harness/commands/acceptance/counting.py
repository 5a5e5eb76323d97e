"""Gets the target's greedy outputs, by generating or by streaming given ones, and counts their accepted drafts."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.settings import Settings, TreeShape
from specparity.harness.drivers.reference.generate import generate_greedily
from specparity.harness.oracle import DraftOracle, Oracle, accepted_per_step
from specparity.harness.oracle.acceptance import (
    Comparison,
    Continuation,
    compare,
)
from specparity.harness.oracle.transformers_target import TransformersModel

ENGINE, BATCHED = "the reference engine", "transformers in batches"
NEAR_TIE = 1e-3
"""How far below the oracle's best logprob the engine's token may lie. Both compute in float32 or better."""
STREAMED_TOKENS = 1 << 14
"""The target's layers are loaded once for about this many given tokens."""


@dataclass(frozen=True)
class Counted:
    continuation: Continuation
    accepted: dict[TreeShape, tuple[int, ...]]
    regrets: tuple[float, ...]
    """The regret of each output token that is not the oracle's greedy choice."""
    comparison: Comparison | None


def count(
    oracle: Oracle,
    drafter: DraftOracle,
    shapes: tuple[TreeShape, ...],
    continuations: Iterable[Continuation],
    noise: float,
) -> Iterator[Counted]:
    """The oracle's accepted drafts along each output, for each shape. Reported counts are held to the first shape."""
    for one in continuations:
        # First, because a large target's pass does not stay in the memo beside the drafter's.
        short = tuple(filter(None, regrets(oracle, one)[: len(one.output)]))
        accepted = {
            shape: accepted_per_step(drafter, one.prompt, one.following, None, shape, len(one.output))
            for shape in shapes
        }
        yield Counted(one, accepted, short, compare(drafter, shapes[0], one, noise))


def regrets(oracle: Oracle, one: Continuation) -> list[float]:
    """For each token after the prompt, how far its logprob falls short of the best, at least."""
    scores = oracle.score(Request("verify", one.prompt, len(one.following)), one.following, None)
    own = np.where(scores.ids == np.array(one.following)[:, None], scores.logprobs, scores.logprobs[:, -1:])
    return list((scores.logprobs[:, 0] - own.max(axis=1)).tolist())


def generated(
    oracle: Oracle, settings: Settings, requests: Sequence[Request], lookahead: int, progress: Callable[[str], None]
) -> Iterator[Continuation]:
    """Greedy outputs from the reference engine. The oracle generates where the engine cannot, or is wrong."""
    folder = oracle.target.decoder.weights.folder
    try:
        outputs = generate_greedily(folder, settings, requests, lookahead, lambda n: progress(f"generating, step {n}"))
    except InputError as error:
        outputs, cause = [], str(error)
    # The engine's parts refer to one another, and its weights must go before the oracle loads its own.
    gc.collect()
    if not outputs:
        yield from (_by_oracle(oracle, one, lookahead, f"cannot run this target ({cause})") for one in requests)
        return
    for request, (output, ahead) in zip(requests, outputs, strict=True):
        one = Continuation(request.prompt, output, ahead, origin=ENGINE)
        verified = max(regrets(oracle, one)) <= NEAR_TIE
        yield one if verified else _by_oracle(oracle, request, lookahead, "chose tokens that the oracle rejects")


def generated_in_batches(
    oracle: Oracle,
    model: TransformersModel,
    requests: Sequence[Request],
    lookahead: int,
    size: int,
    progress: Callable[[str], None],
) -> Iterator[Continuation]:
    """As `generated`, for a target that only transformers runs."""
    for start in range(0, len(requests), size):
        batch = requests[start : start + size]
        progress(f"generating requests {start + 1} to {start + len(batch)} of {len(requests)}")
        outputs = model.generate_together([one.prompt for one in batch], batch[0].max_new_tokens + lookahead)
        for request, tokens in zip(batch, outputs, strict=True):
            stops = (index + 1 for index, token in enumerate(tokens) if token in request.stop_tokens)
            end = min(next(stops, request.max_new_tokens), request.max_new_tokens)
            one = Continuation(request.prompt, tokens[:end], tokens[end:][:lookahead], origin=BATCHED)
            verified = len(one.lookahead) == lookahead and max(regrets(oracle, one)) <= NEAR_TIE
            yield one if verified else _by_oracle(oracle, request, lookahead, "chose other tokens", BATCHED)


def _by_oracle(oracle: Oracle, request: Request, lookahead: int, why: str, who: str = ENGINE) -> Continuation:
    output = oracle.generate(
        Request("output", request.prompt, request.max_new_tokens, ignore_eos=not request.stop_tokens), None
    )
    ahead = oracle.generate(Request("lookahead", request.prompt + output, lookahead, ignore_eos=True), None)
    return Continuation(request.prompt, output, ahead, origin=f"the oracle, as {who} {why}")


def streamed(oracle: Oracle, drafter: DraftOracle, given: Iterable[Continuation]) -> Iterator[Continuation]:
    """Yields each continuation once the target has read it, one layer at a time."""
    for group in _groups(given):
        oracle.target.stream([one.tokens[:-1] for one in group], drafter.drafter.taps if drafter.drafter else ())
        yield from group


def _groups(given: Iterable[Continuation]) -> list[list[Continuation]]:
    groups: list[list[Continuation]] = []
    room = 0
    for one in given:
        if len(one.tokens) > room:
            groups.append([])
            room = STREAMED_TOKENS
        groups[-1].append(one)
        room -= len(one.tokens)
    return groups
