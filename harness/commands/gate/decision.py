"""Whether a comment starts a run, on which commit and with which selectors, and the comment that answers it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specparity.engine.errors import InputError, insist
from specparity.harness.commands.gate.github import Repository
from specparity.harness.reports import markdown, store
from specparity.harness.selection.comments import FAILED, first_line, words

TRIGGERS = ("/rerun-test", "/rerun-group", "/rerun-failed-ci")
WRITERS = ("write", "admin")
"""The permissions that may start a run. GitHub reports the maintain role as write."""
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class Policy:
    triggers: Sequence[str] = TRIGGERS
    allowed: Sequence[str] = ()
    """Logins that may start a run without write permission."""
    workflow: str = "pull-request.yml"
    """The workflow whose report holds the failed cases."""


@dataclass(frozen=True)
class Decision:
    """Each field is one line, and becomes an output of the workflow's step."""

    action: str
    """`run`, `refuse` (with a reply) or `ignore` (without one, so that a stranger cannot make the bot post)."""
    reason: str = ""
    commit: str = ""
    base: str = ""
    selectors: str = ""
    """The selectors, after a trigger word so that no command can take them for an option."""
    previous_run: str = ""


def _may_trigger(repository: Repository, login: str, policy: Policy) -> bool:
    if login.lower() in (name.lower().removeprefix("@") for name in policy.allowed):
        return True
    answer = repository.call(f"collaborators/{quote(login, safe='')}/permission")
    return bool(answer) and answer["permission"] in WRITERS


def _unreviewed(pull: Mapping[str, Any], commented_at: str, named: Sequence[str]) -> str | None:
    """Why the head may not be what the commenter read. A commit's own dates prove nothing: its author sets them."""
    head, source = pull["head"]["sha"], pull["head"]["repo"]
    if named:
        return None if set(named) == {head} else f"the head is now {head}, not the commit that the comment names"
    if source and source["full_name"] == pull["base"]["repo"]["full_name"]:
        return None  # Only people with write permission push here.
    if source and datetime.fromisoformat(source["pushed_at"]) < datetime.fromisoformat(commented_at):
        return None
    return f"the fork changed after the comment; review {head}, then comment again with that hash on the first line"


def _previous_run(repository: Repository, commit: str, policy: Policy) -> str:
    """The id of the newest run that left a report. One that was cancelled, or that failed early, has none."""
    runs = repository.call(f"actions/workflows/{quote(policy.workflow)}/runs?head_sha={commit}&status=completed")
    for run in runs["workflow_runs"] if runs else ():
        listed = repository.call(f"actions/runs/{int(run['id'])}/artifacts")
        if listed and any(not artifact["expired"] for artifact in listed["artifacts"]):
            return str(run["id"])
    return ""


def decide(event: Mapping[str, Any], repository: Repository, policy: Policy) -> Decision:
    if event.get("action") != "created" or "pull_request" not in event.get("issue", {}):
        return Decision("ignore", "this is not a new comment on a pull request")
    comment = event["comment"]
    trigger, _, rest = " ".join(first_line(comment["body"]).split()).partition(" ")
    if trigger.lower().rstrip(":") not in map(str.lower, policy.triggers):
        return Decision("ignore", "the comment does not start with a trigger word")
    if not _may_trigger(repository, comment["user"]["login"], policy):
        return Decision("ignore", "the commenter has no write permission and is not on the allow-list")
    pull = repository.call(f"pulls/{int(event['issue']['number'])}")
    insist(pull, "GitHub does not know this pull request")
    if pull["state"] != "open":
        return Decision("refuse", "this pull request is closed")
    given = words(f"{TRIGGERS[2] if 'failed' in trigger.lower() else TRIGGERS[0]} {rest}")
    named = [word for word in given if _COMMIT.fullmatch(word)]
    selectors = [word for word in given if word not in named]
    if not selectors:
        return Decision("refuse", "name a suite, a test or a group on the comment's first line")
    if reason := _unreviewed(pull, comment["created_at"], named):
        return Decision("refuse", reason)
    commit = pull["head"]["sha"]
    previous = _previous_run(repository, commit, policy) if FAILED in selectors else ""
    if FAILED in selectors and not previous:
        return Decision("refuse", f"no run of {policy.workflow} has finished for {commit} and left a report")
    return Decision("run", "", commit, pull["base"]["sha"], " ".join([TRIGGERS[0], *selectors]), previous)


def reply(decision: Decision, report: Path, run_url: str) -> tuple[str, bool]:
    """The text, and whether the run was green.

    The pull request's code wrote the report's folder, so its Markdown is not posted: ours is made from the JSON.
    """
    if decision.action != "run":
        return "### specparity: not run\n\n" + markdown.block([decision.reason]), False
    try:
        result = store.load(report)
        body, green = markdown.render(result), not result.status
    except InputError:
        body, green = "### specparity: no report\n\nThe run ended without a report that can be read.\n", False
    asked = markdown.block([decision.selectors[:1000]])
    return f"{body}\n{asked}\n\nOn {decision.commit}. [Logs and the HTML report]({run_url})\n", green
