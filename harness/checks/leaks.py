"""A leak as an outsider sees it: the pool can no longer hold what it held."""

from collections.abc import Callable

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario, Submit, Wait
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.verdicts import EngineError, Failure, Finding, Phase


def assert_pool_is_whole(play: Callable[[Scenario], Inquiry], history: Scenario, large: Request) -> None:
    """A request that nearly fills the pool is served from a fresh engine, and again after the `history`.

    Each is played alone first, so that a hang or a crash of the two together can only come from what was left.
    """
    play(Scenario.together(large))
    play(history)
    try:
        play(Scenario((*history.events, Wait(), Submit(large))))
    except EngineError as error:
        size = len(large.prompt) + large.max_new_tokens
        claim, expected = "the pool no longer holds what it held", f"{size} tokens, as before the other requests"
        raise Failure(Finding(Phase.ACCOUNTING, claim, large.id, expected=expected, actual=str(error))) from error
