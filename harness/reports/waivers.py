"""Known failures, each with a reason, a link and an optional expiry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.core.files import read_toml, strings
from specparity.harness.core.validation import validated
from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports.records import BROKEN, Case
from specparity.harness.selection.selectors import Catalogue

SCHEMA = 1


@dataclass(frozen=True)
class Waiver:
    cases: tuple[str, ...]
    """Selectors of the cases that it covers."""
    reason: str
    link: str
    expires: date | None = None
    """The last day on which it holds."""
    claim: str = ""
    """Only a failure whose reason contains this is waived, so that a second bug is not hidden."""
    needs: tuple[str, ...] = ()
    """For `explore`, whose scenarios have no ids: what one must have to meet the bug. Empty waives nothing there."""

    def __post_init__(self) -> None:
        insist(self.reason and self.link, "it needs a reason and a link")

    def __str__(self) -> str:
        return f"{self.reason} ({self.link}" + (f", until {self.expires})" if self.expires else ")")


def _waiver(entry: dict[str, Any], place: str) -> Waiver:
    """Reads one `[[waiver]]`. A selector may stand alone, and a date may be text or have a time."""
    typed: dict[str, Any]
    typed = {name: value.strip() for name, value in entry.items() if name in ("reason", "link") and type(value) is str}
    if "expires" in entry:
        try:
            typed["expires"] = date.fromisoformat(str(entry["expires"]).strip()[:10])
        except ValueError:
            raise InputError(f"{place}: expires = {entry['expires']!r} is not a date such as 2027-01-31") from None
    try:
        if "needs" in entry:
            typed["needs"] = strings(entry["needs"], "needs")
        return validated(Waiver, entry | typed | {"cases": strings(entry.get("cases"), "cases")})
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def read_waivers(path: Path) -> tuple[Waiver, ...]:
    table = read_toml(path)
    schema, entries = table.pop("schema", SCHEMA), table.pop("waiver", [])
    insist(schema == SCHEMA, f"{path} has schema {schema!r}, and this release reads {SCHEMA}")
    tables = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    insist(tables and not table, f"{path}: each waiver must stand under its own [[waiver]] line")
    return tuple(_waiver(entry, f"{path}, waiver {number}") for number, entry in enumerate(entries, 1))


def waivers_by_case(waivers: Sequence[Waiver], ids: Sequence[str]) -> dict[str, list[Waiver]]:
    """Each case's waivers. One that matches no case is no error, as it may be meant for `--full`."""
    catalogue = Catalogue(ids)
    found: dict[str, list[Waiver]] = {}
    for waiver in waivers:
        for id in {id for selector in waiver.cases for id in catalogue.select([selector]).ids}:
            found.setdefault(id, []).append(waiver)
    return found


def waive(case: Case, waivers: Sequence[Waiver], today: date) -> Case:
    if case.verdict not in BROKEN:
        return replace(case, waiver=str(waivers[0])) if waivers else case
    fitting = [waiver for waiver in waivers if waiver.claim in (case.reason or "")]
    for waiver in fitting:
        if waiver.expires is None or today <= waiver.expires:
            return replace(case, verdict=Verdict.WAIVED, waiver=str(waiver))
    notes = [f"\nits waiver has expired: {waiver}" for waiver in fitting]
    # Escaped, because a pasted curly quote or no-break space looks like the plain one.
    notes = notes or [f"\nits waiver is for another claim: {waiver.claim!a}" for waiver in waivers]
    return replace(case, detail=(case.detail or "") + "".join(notes))
