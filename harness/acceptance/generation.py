"""The target's greedy outputs: the reference engine generates them in batches, and the oracle verifies them."""

import gc
from collections.abc import Callable, Iterator, Sequence

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.settings import Settings
from specparity.harness.acceptance.continuations import Continuation
from specparity.harness.acceptance.counting import regrets
from specparity.harness.adapters.reference_generation import generate_greedily
from specparity.harness.oracle import Oracle

ENGINE = "the reference engine"
NEAR_TIE = 1e-3
"""How far below the oracle's best logprob the engine's token may lie. Both compute in float32 or better."""


def generated(
    oracle: Oracle, settings: Settings, requests: Sequence[Request], lookahead: int, progress: Callable[[str], None]
) -> Iterator[Continuation]:
    """The oracle reads more kinds of checkpoint than the engine, and has the last word, so it can stand in for it."""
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


def _by_oracle(oracle: Oracle, request: Request, lookahead: int, why: str) -> Continuation:
    output = oracle.generate(
        Request("output", request.prompt, request.max_new_tokens, ignore_eos=not request.stop_tokens), None
    )
    ahead = oracle.generate(Request("lookahead", request.prompt + output, lookahead, ignore_eos=True), None)
    return Continuation(request.prompt, output, ahead, origin=f"the oracle, as {ENGINE} {why}")
