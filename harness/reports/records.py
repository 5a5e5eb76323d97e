"""What a run leaves: one record for each case, and the report that holds them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specparity.harness.core.case_id import CaseId
from specparity.harness.core.verdicts import Finding, Phase, Status, Verdict

BROKEN = (Verdict.FAILED, Verdict.ENGINE_ERROR)
RED = (*BROKEN, Verdict.NOT_EXERCISED)
HELD = (Verdict.PASSED, Verdict.WITHIN_NOISE)


@dataclass(frozen=True)
class Case:
    id: str
    verdict: Verdict
    reason: str | None = None
    """Why it did not pass, in one line."""
    detail: str | None = None
    """The whole message or traceback."""
    finding: Finding | None = None
    command: str | None = None
    """The command that runs this case again."""
    waiver: str | None = None
    """The waiver that names this case, whatever its verdict."""
    cell: str = ""
    """In a report merged from runs with different flags, the flags that set this case's run apart."""
    seconds: float = 0.0
    evidence: Mapping[str, int] = field(default_factory=dict)
    tokens_compared: int = 0
    accept_lengths: Mapping[str, int] = field(default_factory=dict)
    accepted: int = 0
    drafted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    outputs: tuple[str, ...] = ()
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """Evidence that the case needed and could not observe, with what took its place."""
    reach: Mapping[str, int] = field(default_factory=dict)

    @property
    def suite(self) -> str:
        return CaseId.parse(self.id).suite

    @property
    def label(self) -> str:
        """The id and the cell, which together are unique in a report."""
        return f"{self.id} {self.cell}".rstrip()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Case":
        values = {**_known(cls, data), "verdict": Verdict(data["verdict"]), "outputs": tuple(data.get("outputs", ()))}
        if finding := data.get("finding"):
            tokens = {name: tuple(finding.get(name, ())) for name in ("expected_tokens", "actual_tokens")}
            values["finding"] = Finding(**{**_known(Finding, finding), **tokens, "phase": Phase(finding["phase"])})
        return cls(**values)


def _known(record: type, data: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the record has a field for. A later release may add others within one schema."""
    return {entry.name: data[entry.name] for entry in fields(record) if entry.name in data}


@dataclass(frozen=True)
class Shard:
    index: int
    """Which shard, counted from 1."""
    count: int
    selection: str
    """A digest of the case ids of all shards together."""


@dataclass(frozen=True)
class Report:
    cases: tuple[Case, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    """The flags of `specparity run` that say what was judged."""
    outside: bool = False
    """The subject was not the reference engine."""
    problems: tuple[str, ...] = ()
    """Bad input, a line each."""
    complete: bool = True
    not_run: tuple[str, ...] = ()
    shard: Shard | None = None
    seconds: float = 0.0

    @property
    def verdicts(self) -> dict[Verdict, int]:
        counts = Counter(case.verdict for case in self.cases)
        return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}

    @property
    def judged(self) -> bool:
        """Whether any case passed or failed. Waived ones do not count, since even a dead server can be waived."""
        return any(case.verdict in (*HELD, *BROKEN) for case in self.cases)

    @property
    def lost_its_server(self) -> bool:
        """Whether a server that we did not start, and so cannot restart, was gone for several waived cases."""
        unanswered = [case for case in self.cases if case.waiver and "nothing answers at" in (case.reason or "")]
        return len(unanswered) > 1 and "logs" not in self.environment

    @property
    def status(self) -> Status:
        if any(verdict in BROKEN for verdict in self.verdicts):
            return Status.FAILED
        if self.problems:
            return Status.BAD_INPUT
        if Verdict.NOT_EXERCISED in self.verdicts or not self.judged or not self.complete or self.lost_its_server:
            return Status.UNDECIDED
        return Status.OK
