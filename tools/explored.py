"""Choose the scenarios of `suites/explored`: explore from a seed, then keep the few that reach the most.

Their names are case ids, so a file that is there stays, and only what it does not reach is added.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from specparity.harness.adapters.reference_outside import INSIDE_ONLY
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.evidence import Evidence
from specparity.harness.examiner import Examiner
from specparity.harness.exploring import behaviours, files, session
from specparity.harness.exploring.behaviours import Combination
from specparity.harness.exploring.steering import Steering
from specparity.harness.exploring.trials import Trial
from specparity.harness.options import Options
from specparity.harness.requirements import evidence_implied
from specparity.harness.selection.ids import BUNDLED_SUITES

FOLDER = BUNDLED_SUITES / "explored"
ENOUGH_DRAFTS = 4
"""So many accepted ones leave some in any precision."""


def exercises_its_settings(trial: Trial, run: Inquiry) -> bool:
    drafts = trial.settings.drafter is None or run.evidence[Evidence.ACCEPTED_DRAFTS] >= ENOUGH_DRAFTS
    return drafts and all(run.evidence[name] > 1 for name in evidence_implied(trial.settings))


def cost(trial: Trial, run: Inquiry) -> float:
    """In steps, not seconds, so that the choice repeats."""
    assert run.trace is not None
    settings, steps = trial.settings, max(event.step for event in run.trace.events)
    captures = 8 * len(run.settings.capture_sizes) * settings.graphs
    return (10 + steps + captures + 30 * settings.warmup) * settings.num_ranks


def worth(combinations: set[Combination]) -> int:
    """A bug with fewer conditions is the likelier one."""
    return sum(4 ** (3 - len(combination)) for combination in combinations)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.explored", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenarios", type=int, default=2500, help="how many to explore")
    parser.add_argument("--keep", type=int, default=96, help="how many the folder holds afterwards")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    args = parser.parse_args()
    with session.opened(Options()) as subject:
        steering, play = Steering(subject, args.seed), Examiner(subject).judged
        # The trace steers, and the scenarios do only what a server's API can, so that they run at every level.
        steering.info = replace(steering.info, features=steering.info.features - INSIDE_ONLY)
        kept = [files.load(path) for path in sorted(args.folder.glob("*.json"))]
        for trial in kept:
            steering.note(trial, trial.examine(play))
        covered, found = set(steering.reached), []
        for _ in range(args.scenarios):
            trial = steering.next_trial()
            reached = steering.note(trial, run := trial.examine(play))
            if exercises_its_settings(trial, run):
                found.append((trial, reached, cost(trial, run)))
    for _ in range(args.keep - len(kept)):
        trial, reached, _ = max(found, key=lambda one: worth(one[1] - covered) / one[2] ** 0.5)
        histories = {history for history, *_ in reached - covered}
        files.save(trial, "; ".join(one for one in behaviours.HISTORIES if one in histories), args.folder)
        covered |= reached
    for features in range(3):
        ours, all = (sum(len(one) == 1 + features for one in group) for group in (covered, steering.reached))
        print(f"a history with {features} features: {ours:,} of the {all:,} combinations that exploring reached")


if __name__ == "__main__":
    main()
