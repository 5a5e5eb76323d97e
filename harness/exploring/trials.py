"""A trial: settings and a scenario, which is all that it takes to show a failure again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.checks.sameness import assert_same_speculation
from specparity.harness.verdicts import NotExercised

Play = Callable[[Settings, Scenario], Inquiry]
"""Runs a scenario and holds it to every check."""


@dataclass(frozen=True)
class Trial:
    settings: Settings
    scenario: Scenario

    def examine(self, play: Play) -> Inquiry:
        run = play(self.settings, self.scenario)
        compare_with_bare(run, play)
        return run


def compare_with_bare(run: Inquiry, play: Play) -> None:
    """The oracle fixes neither a seeded sample nor the last bit of a logit. A run with no serving feature does."""
    seeded = any(story.repeatable and not story.request.sampling.greedy for story in run.stories.values())
    if run.tolerance.between_settings == 0 or (seeded and run.tolerance.exact):
        bare = play(run.settings.as_bare(), run.run.scenario)
        with suppress(NotExercised):  # Aborts may have left nothing to compare.
            assert_same_speculation(run, bare)
