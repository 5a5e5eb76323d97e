"""Narrowing, on made-up bugs whose needs are known."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from specparity.engine.errors import insist
from specparity.harness import Abort, Evict, LoadAdapter, Request, Sampling, Scenario, Settings, Submit, Wait
from specparity.harness.core.verdicts import EngineError
from specparity.harness.judging.narrowing import narrow
from specparity.harness.judging.simplifications import what_it_needs
from specparity.harness.judging.trial import Trial

SETTINGS = Settings("moe", "mtp", 4, 8, 9, 4, True, (2, 4), overlap=True, chunk_size=5, max_total_tokens=99)
EXTRAS = {"sampling": Sampling(1.0, seed=1, presence_penalty=1.0), "logprobs": 1, "ignore_eos": True}
SUBMITS = [Submit(Request(f"r{n}", (7,) * 20, 20, "x", **EXTRAS)) for n in range(9)]
EVENTS = (LoadAdapter("x", "lora_a"), *SUBMITS[:4], Wait(2), Abort("r1"), Evict("draft"), *SUBMITS[4:])
TRIAL = Trial(SETTINGS, Scenario(EVENTS))


def narrowed(shows, seconds=math.inf):
    def play(settings, scenario):
        if shows(settings, scenario):
            raise EngineError(f"with {len(scenario.requests)} requests")
        return SimpleNamespace(stories={}, tolerance=SimpleNamespace(between_settings=None))

    return narrow(TRIAL, EngineError("at first"), play, seconds)


BUGS = {
    "graphs, topk > 1 and two requests": lambda s, c: s.graphs and s.topk > 1 and len(c.requests) > 1,
    "only one request": lambda s, c: True,
    "overlap, speculation and one request": lambda s, c: s.overlap and s.drafter,
    "target=moe, drafter=mtp and one request": lambda s, c: (s.target, s.drafter) == ("moe", "mtp"),
    "an abort, a penalty and one request": lambda s, c: Abort("r1") in c.events and c.requests[0].sampling.penalized,
    "prefix_cache, an adapter and two requests that arrive apart": lambda s, c: (
        s.prefix_cache and Wait(2) in c.events and {"r0", "r8"} <= {one.id for one in c.requests if one.adapter}
    ),
}


@pytest.mark.parametrize("words", BUGS)
def test_it_ends_at_what_the_bug_needs(words):
    result = narrowed(BUGS[words])
    assert what_it_needs(result.trial) == f"needs {words}"
    assert result.finished and str(result.error) == f"with {len(result.trial.scenario.requests)} requests"


def test_requests_get_shorter():
    (request,) = narrowed(lambda s, c: len(c.requests[0].prompt) >= 8).trial.scenario.requests
    assert (len(request.prompt), request.max_new_tokens) == (8, 1)


def test_a_refusal_is_not_the_failure():
    def shows(settings, scenario):
        insist(settings.chunk_size, "this needs a chunk_size")
        return True

    assert narrowed(shows).trial.settings == replace(Settings(drafter=None, prefix_cache=False), chunk_size=5)


def test_it_says_when_time_ran_out():
    result = narrowed(lambda s, c: True, seconds=0)
    assert result.trial == TRIAL and "0 runs; time ran out" in result.summary
