"""Choose the scenarios of `suites/explored`: explore from a seed, then keep the few that reach the most.

Their names are case ids, so a file that is there stays, and only what it does not reach is added.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.commands.explore import behaviours, session
from specparity.harness.commands.explore.behaviours import Combination
from specparity.harness.commands.explore.explorer import Steering
from specparity.harness.core.case_id import BUNDLED_SUITES
from specparity.harness.core.evidence import Evidence, evidence_implied
from specparity.harness.core.options import Options
from specparity.harness.drivers.reference.as_server import INSIDE_ONLY
from specparity.harness.judging.by_oracle import OracleSubject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.judging.trial import Trial, load_trial, save_trial

FOLDER = BUNDLED_SUITES / "explored"
ENOUGH_DRAFTS = 4
"""So many accepted ones leave some in any precision."""


def exercises_its_settings(trial: Trial, run: JudgedRun) -> bool:
    drafts = trial.settings.drafter is None or run.evidence[Evidence.ACCEPTED_DRAFTS] >= ENOUGH_DRAFTS
    return drafts and all(run.evidence[name] > 1 for name in evidence_implied(trial.settings))


def cost(trial: Trial, run: JudgedRun) -> float:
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
        assert isinstance(subject, OracleSubject)
        steering, play = Steering(subject, args.seed), CaseRunner(subject).judged
        # The trace steers, and the scenarios do only what a server's API can, so that they run at every level.
        steering.info = replace(steering.info, features=steering.info.features - INSIDE_ONLY)
        kept = [load_trial(path) for path in sorted(args.folder.glob("*.json"))]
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
        save_trial(trial, "; ".join(one for one in behaviours.HISTORIES if one in histories), args.folder)
        covered |= reached
    for features in range(3):
        ours, all = (sum(len(one) == 1 + features for one in group) for group in (covered, steering.reached))
        print(f"a history with {features} features: {ours:,} of the {all:,} combinations that exploring reached")


if __name__ == "__main__":
    main()
