"""Comparing a run with a golden. Below float64 it stops at the first near-tie, which rounding may decide."""

from typing import Any

import numpy as np

from specparity.harness.checks.goldens import store
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import difference, first_difference
from specparity.harness.checks.subject import HasOracle
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Failure, Phase

_HITS_ON_PROMPTS = ("repeat", "fork")
"""Workloads whose cache hits every engine must match: they depend on neither cached outputs nor arrival order."""


def _before_near_tie(run: JudgedRun, margins: list[float], noise: float) -> int:
    """How many tokens or steps come before the first whose margin is within the noise."""
    near = (index for index, margin in enumerate(margins) if margin < noise + store.PRECISION)
    return len(margins) if run.tolerance.exact else next(near, len(margins))


def _match_tokens(run: JudgedRun, story: RequestStory, golden: dict[str, Any]) -> None:
    expected, actual = tuple(golden["tokens"]), story.output.tokens
    index = first_difference(expected, actual)
    certain = _before_near_tie(run, golden["margins"], run.tolerance.regret)
    if expected != actual and (index == len(expected) or index < certain):
        details = {"expected": str(expected[index:][:4]), "actual": str(actual[index:][:4])}
        claim = "the output is not the golden's"
        raise Failure(
            story.finding_at(Phase.ACCEPT, claim, index, expected_tokens=expected, actual_tokens=actual, **details)
        )
    run.ledger.evidence[Evidence.GOLDEN_TOKENS] += index


def _match_paths(run: JudgedRun, story: RequestStory, golden: dict[str, Any]) -> None:
    expected = golden["paths"].split(" | ")
    certain = _before_near_tie(run, golden["margins"], run.tolerance.draft)
    for event, path in zip(story.decodes, expected[:certain], strict=False):
        if path != (actual := store.paths_text([event.tokens[:-1][: len(story.tokens) - event.root - 1]])):
            claim = "an accepted path is not the golden's"
            raise Failure(
                story.finding(Phase.ACCEPT, claim, event.step, position=event.root, expected=path, actual=actual)
            )


def _match_kv(run: JudgedRun, story: RequestStory, cache: str, expected: list[float]) -> None:
    released = story.admissions[-1].released
    assert released is not None
    actual = store.kv_summary(released.kv[cache])
    if wrong := difference(np.array(expected), actual, store.PRECISION + run.tolerance.kv):
        claim = f"the {cache} cache's KV is not the golden's"
        raise Failure(story.finding(Phase.COMPACT, claim, released.step, **wrong[1]))


def _match_hit(run: JudgedRun, story: RequestStory, reusable: dict[str, int]) -> None:
    settings = run.settings
    cached = [reusable["target"], len(story.request.prompt) - 1]
    if run.drafter:
        cached.append(reusable["shifted draft" if run.drafter.shifted else "plain draft"])
    longest = min(cached) if settings.prefix_cache else 0
    # An outside engine may stop one token short, as SGLang does.
    shortest = longest if run.trace else max(longest - 1, 0)
    least, most = (length - length % settings.page_size for length in (shortest, longest))
    if not least <= (hit := story.output.cached_tokens or 0) <= most:
        claim, expected = "a cache hit is not the golden's", str(most) if least == most else f"{least} to {most}"
        raise Failure(story.finding(Phase.CACHE_REUSE, claim, expected=expected, actual=str(hit)))


def assert_matches_golden(run: JudgedRun, workload: str) -> None:
    """Compares the run's tokens, accepted drafts, KV and cache hits with the stored golden of `workload`.

    It does nothing unless the run is on the bundled models. On those a missing golden fails.
    """
    if not (isinstance(run.subject, HasOracle) and run.subject.bundled):
        return
    name = f"{workload}-{run.settings.target}"
    run.ledger.required.append(Evidence.GOLDEN_TOKENS)
    for id, golden in store.load(name)["requests"].items():
        story = run.stories.get(id)
        if story is None or golden["request"] != store.request_digest(story.request, story.adapter):
            raise store.unusable(name, f"was written for another request {id}")
        _match_tokens(run, story, golden)
        if not run.trace and workload in _HITS_ON_PROMPTS:
            _match_hit(run, story, golden["reusable"])
        if not run.trace or list(story.output.tokens) != golden["tokens"]:
            continue
        if not run.forced(story.admissions[-1]):
            _match_kv(run, story, "target", golden["kv"])
        if drafts := golden["drafts"].get(store.label(run.settings)):
            _match_paths(run, story, drafts)
            _match_kv(run, story, "draft", drafts["kv"])
        if "reusable" in golden:
            _match_hit(run, story, golden["reusable"])
