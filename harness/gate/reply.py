"""The one comment that answers a trigger."""

from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.gate.decision import Decision
from specparity.harness.reports import markdown, store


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
