"""Answer a /rerun-test comment, as a step of a GitHub workflow."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.commands.gate.decision import Decision, Policy, decide, reply
from specparity.harness.commands.gate.github import Repository
from specparity.harness.core.files import read_text
from specparity.harness.core.verdicts import Status

MOST_EVENT_BYTES = 1 << 25


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("step", choices=("decide", "reply"), help="decide before the run, or reply after it")
    add("--triggers", type=_names, metavar="WORDS", help=f"default: {' '.join(Policy.triggers)}")
    add("--allow", type=_names, default=[], metavar="LOGINS", help="who may trigger a run without write permission")
    add("--workflow", default=Policy.workflow, metavar="FILE", help="the workflow whose failed cases can be rerun")
    add("--decision", metavar="JSON", help="for reply: the output of decide")
    add("--report", type=Path, default=Path("report"), metavar="DIR", help="for reply: the run's report")


def _variable(name: str) -> str:
    insist(os.environ.get(name), f"{name} is not set: `specparity gate` runs as a step of a GitHub workflow")
    return os.environ[name]


def _decide(args: argparse.Namespace, event: dict[str, Any], repository: Repository) -> Status:
    for trigger in args.triggers or ():
        insist(trigger.startswith("/"), f"the trigger {trigger} does not start with /")
    decision = decide(event, repository, Policy(args.triggers or Policy.triggers, args.allow, args.workflow))
    with open(_variable("GITHUB_OUTPUT"), "a", encoding="utf-8") as outputs:
        print(f"decision={json.dumps(asdict(decision))}", file=outputs)
    print(f"{decision.action}: {decision.reason or decision.commit}")
    return Status.OK


def _reply(args: argparse.Namespace, event: dict[str, Any], repository: Repository) -> Status:
    insist(args.decision, "reply needs --decision")
    run_url = f"{_variable('GITHUB_SERVER_URL')}/{repository.name}/actions/runs/{_variable('GITHUB_RUN_ID')}"
    text, green = reply(Decision(**json.loads(args.decision)), args.report, run_url)
    repository.call(f"issues/{int(event['issue']['number'])}/comments", {"body": text})
    print("replied")
    return Status.OK if green else Status.FAILED


def main(args: argparse.Namespace) -> int:
    path = Path(_variable("GITHUB_EVENT_PATH"))
    repository = Repository(_variable("GITHUB_API_URL"), _variable("GITHUB_REPOSITORY"), _variable("GITHUB_TOKEN"))
    try:
        event = json.loads(read_text(path, MOST_EVENT_BYTES))
        return (_decide if args.step == "decide" else _reply)(args, event, repository)
    except (json.JSONDecodeError, KeyError) as error:
        raise InputError(f"the event, the decision or GitHub's answer is not as expected: {error!r}") from error
