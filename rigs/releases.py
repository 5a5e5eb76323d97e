"""Bugs that shipped in transformers. Each must turn a case red that is green in the release that fixed it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from rigs.kit import DRAFTER, TARGET
from rigs.trial import BROKEN, GREEN, Outcome, RigRun, Runner, expect

LOOKUP = {"prompt_lookup_num_tokens": 4}
ASSISTANT = {"assistant_model": DRAFTER}
OTHER_VOCABULARY = {"assistant_model": "distilbert/distilgpt2"}
STOPS = "test_stop_inside_an_accepted_run"


@dataclass(frozen=True)
class Bug:
    name: str
    wrong: str
    right: str | None
    args: Mapping[str, object]
    case: str
    short: bool = False
    verdict: str = "failed"


BUGS = (
    Bug("30042", "4.40.2", "4.41.0", ASSISTANT, "test_speculation_matches_plain[workload=short]"),
    Bug("31301", "4.43.4", "4.44.0", LOOKUP, f"{STOPS}[stop=token]"),
    Bug("32867", "4.44.2", "4.45.0", ASSISTANT, "test_samples_follow_the_target"),
    Bug("46993", "5.13.1", "5.14.0", LOOKUP, f"{STOPS}[stop=length]", short=True),
    Bug("47912", "5.17.0", "5.18.0", OTHER_VOCABULARY, f"{STOPS}[stop=token]"),
    Bug("48039-lookup", "5.27.1", None, LOOKUP, f"{STOPS}[stop=string]"),
    Bug("48039-assistant", "5.27.1", None, ASSISTANT, f"{STOPS}[stop=string]", verdict="engine_error"),
)


def _judge(runner: Runner, bug: Bug, version: str) -> Outcome:
    flags = ("--engine=transformers", f"--model={TARGET}", f"--candidate-args={json.dumps(bug.args)}")
    return runner.run(*flags, *runner.select(bug.case), python_path=runner.kit.transformers(version))


def caught(runner: Runner, bug: Bug) -> None:
    outcome = _judge(runner, bug, bug.wrong)
    broken, red = outcome.having(BROKEN), {name for name in outcome.having((bug.verdict,)) if bug.case in name}
    expect(red, f"{bug.case} must be red in {bug.wrong}")
    if bug.right is None:
        expect(broken == red, f"no other case may be red in the newest release: {sorted(broken - red)}")
    else:
        expect(red & _judge(runner, bug, bug.right).having(GREEN), f"{bug.case} must be green in {bug.right}")


def trials() -> Iterator[RigRun]:
    return (RigRun(f"transformers-{bug.name}", partial(caught, bug=bug), bug.short) for bug in BUGS)
