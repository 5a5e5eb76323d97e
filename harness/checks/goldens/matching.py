"""Holding a run to a golden. Under noise that goes as far as the first decision whose margin is inside the noise."""

from typing import Any

import numpy as np

from specparity.harness.checks.goldens.store import (
    PRECISION,
    kv_summary,
    label,
    load,
    request_digest,
    spelled,
    unusable,
)
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import difference, first_difference
from specparity.harness.checks.subject import HasOracle
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Failure, Phase

_OF_PROMPTS_ALONE = ("repeat", "fork")
"""Workloads whose hits do not depend on what an engine keeps of outputs, or on the order of arrival."""


def _decided(run: JudgedRun, margins: list[float], noise: float) -> int:
    """How many decisions come before the first near tie."""
    near = (index for index, margin in enumerate(margins) if margin < noise + PRECISION)
    return len(margins) if run.tolerance.exact else next(near, len(margins))


def _match_tokens(run: JudgedRun, story: RequestStory, golden: dict[str, Any]) -> None:
    expected, actual = tuple(golden["tokens"]), story.output.tokens
    index = first_difference(expected, actual)
    if expected != actual and (
        index == len(expected) or index < _decided(run, golden["margins"], run.tolerance.regret)
    ):
        details = {"expected": str(expected[index:][:4]), "actual": str(actual[index:][:4])}
        claim = "the output is not the golden's"
        raise Failure(
            story.finding_at(Phase.ACCEPT, claim, index, expected_tokens=expected, actual_tokens=actual, **details)
        )
    run.ledger.evidence[Evidence.GOLDEN_TOKENS] += index


def _match_paths(run: JudgedRun, story: RequestStory, golden: dict[str, Any]) -> None:
    expected = golden["paths"].split(" | ")
    noise = run.tolerance.draft
    for event, path in zip(story.decodes, expected[: _decided(run, golden["margins"], noise)], strict=False):
        if path != (actual := spelled([event.tokens[:-1][: len(story.tokens) - event.root - 1]])):
            claim = "an accepted path is not the golden's"
            raise Failure(
                story.finding(Phase.ACCEPT, claim, event.step, position=event.root, expected=path, actual=actual)
            )


def _match_kv(run: JudgedRun, story: RequestStory, cache: str, expected: list[float]) -> None:
    released = story.admissions[-1].released
    assert released is not None
    if wrong := difference(np.array(expected), kv_summary(released.kv[cache]), PRECISION + run.tolerance.kv):
        raise Failure(
            story.finding(Phase.COMPACT, f"the {cache} cache's KV is not the golden's", released.step, **wrong[1])
        )


def _match_hit(run: JudgedRun, story: RequestStory, reusable: dict[str, int]) -> None:
    settings = run.settings
    backed = [reusable["target"], len(story.request.prompt) - 1]
    if run.drafter:
        backed.append(reusable["shifted draft" if run.drafter.shifted else "plain draft"])
    # An outside engine may stop one token short, as SGLang does.
    lengths = (max(min(backed) - (not run.trace), 0), min(backed))
    least, most = (length // settings.page_size * settings.page_size * settings.prefix_cache for length in lengths)
    if not least <= (hit := story.output.cached_tokens or 0) <= most:
        claim, expected = "a cache hit is not the golden's", str(most) if least == most else f"{least} to {most}"
        raise Failure(story.finding(Phase.CACHE_REUSE, claim, expected=expected, actual=str(hit)))


def assert_matches_golden(run: JudgedRun, workload: str) -> None:
    """Only the bundled models have goldens. For them a missing one fails."""
    if not (isinstance(run.subject, HasOracle) and run.subject.bundled):
        return
    name = f"{workload}-{run.settings.target}"
    run.ledger.required.append(Evidence.GOLDEN_TOKENS)
    for id, golden in load(name)["requests"].items():
        story = run.stories.get(id)
        if story is None or golden["request"] != request_digest(story.request, story.adapter):
            raise unusable(name, f"was written for another request {id}")
        _match_tokens(run, story, golden)
        if not run.trace and workload in _OF_PROMPTS_ALONE:
            _match_hit(run, story, golden["reusable"])
        if not run.trace or list(story.output.tokens) != golden["tokens"]:
            continue
        if not run.forced(story.admissions[-1]):
            _match_kv(run, story, "target", golden["kv"])
        if drafts := golden["drafts"].get(label(run.settings)):
            _match_paths(run, story, drafts)
            _match_kv(run, story, "draft", drafts["kv"])
        if "reusable" in golden:
            _match_hit(run, story, golden["reusable"])
