"""Bugs that are known: from a waiver, an earlier run, or this one. Each is a claim, and what a trial needs for it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path

from specparity.engine.errors import insist
from specparity.engine.settings import Settings
from specparity.harness.drivers.served.driver import same_drafter
from specparity.harness.judging.narrowing import Narrowed
from specparity.harness.judging.server_narrowing import cause
from specparity.harness.judging.simplifications import EXTRAS, FIELD, extras, longest, shorter_than
from specparity.harness.judging.trial import Trial
from specparity.harness.reports.waivers import read_waivers

_OF_SETTINGS = re.compile(r"(\w+)\s*(?:=\s*(.+)|>\s*(\d{1,9}))?")
_SETTINGS = {one.name for one in fields(Settings)}


@dataclass(frozen=True)
class Known:
    claim: str
    needs: tuple[str, ...]
    """Words of a narrowed failure, such as `a penalty`, `graphs`, `drafter=eagle3` or `num_steps > 2`."""
    label: str
    size: int = 0
    """The least length of a request that meets it: a little under that of the narrowed one."""

    @classmethod
    def found(cls, narrowed: Narrowed, label: str) -> "Known":
        """Any size of a chunk, page or pool counts as the one with which it was found."""
        sizes = (re.sub(r"^(\w+_size|max_\w+)=\d+$", r"\1 > 1", need) for need in narrowed.settings or ())
        return cls(cause(narrowed.error), (*sizes, *extras(narrowed.trial)), label, int(0.7 * longest(narrowed.trial)))

    def explains(self, trial: Trial, error: Exception) -> bool:
        claimed = self.claim in cause(error) or self.claim in str(error).partition("\n")[0]
        return claimed and self.fits(trial)

    def fits(self, trial: Trial) -> bool:
        held = extras(trial)
        return longest(trial) >= self.size and all(need in held or _has(trial.settings, need) for need in self.needs)

    def comes_with(self, settings: Settings) -> bool:
        """Whether these settings alone provoke it."""
        return bool(self.needs) and all(_has(settings, need) for need in self.needs)

    def avoided(self, trial: Trial) -> Trial | None:
        """The trial without one thing that the bug needs. None if that would take another server."""
        steps = extras(trial)
        if need := next((need for need in reversed(self.needs) if need in steps), None):
            return steps[need](trial)
        rest = shorter_than(trial, self.size)
        return None if rest == trial else rest


def _has(settings: Settings, need: str) -> bool:
    if not (parts := _OF_SETTINGS.fullmatch(need)) or parts[1] not in _SETTINGS:
        return False
    value = getattr(settings, parts[1])
    if parts[1] == "drafter" and parts[2] and same_drafter(value, parts[2]):
        return True
    if parts[3]:
        return isinstance(value, int) and value > int(parts[3])
    return str(value).lower() == parts[2].lower() if parts[2] else bool(value)


def waived(path: Path) -> Iterator[Known]:
    for number, waiver in enumerate(read_waivers(path), 1):
        needs = tuple(" ".join(need.lower().split()) for need in waiver.needs)
        for need in needs:
            parts = _OF_SETTINGS.fullmatch(need)
            insist(
                need in EXTRAS or need.startswith(FIELD) or (parts and parts[1] in _SETTINGS),
                f"{path}, waiver {number}: needs {need[:40]!r}, which is neither a setting, as in 'topk > 1', "
                f"nor '{FIELD}NAME', nor one of: {', '.join(EXTRAS)}",
            )
        insist(waiver.claim or not needs, f"{path}, waiver {number}: needs must come with a claim")
        if needs and (waiver.expires is None or date.today() <= waiver.expires):
            yield Known(waiver.claim, needs, f"waived: {waiver}")
