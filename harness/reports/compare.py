"""What changed between two reports of any engine."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from specparity.harness.core.text import one_line
from specparity.harness.core.tolerance import FALSE_ALARM_RATE
from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports.records import BROKEN, HELD, RED, Case, Report
from specparity.harness.reports.summary import total

SMALLEST_FALL = 0.02
"""A rate that falls by less than this share of itself is never reported."""
ACCEPTED = "accepted:"

Pairs = Sequence[tuple[Case, Case]]


@dataclass(frozen=True)
class ReportChange:
    kind: str
    subject: str
    detail: str = ""
    regression: bool = True

    def __str__(self) -> str:
        return one_line(": ".join(filter(None, (self.kind, self.subject, self.detail))))


@dataclass(frozen=True)
class Rate:
    name: str
    hits: str
    trials: str
    cluster: int
    """Tokens are accepted in runs and cached in blocks, so this many count as one independent trial."""

    def of(self, cases: Sequence[Case]) -> float:
        return total(cases, self.hits) / total(cases, self.trials)


RATES = (
    Rate("acceptance", "accepted", "drafted", 4),
    Rate("the share of tokens that came from drafts", "accepted", "tokens_compared", 4),
    Rate("cache hits", "cached_tokens", "prompt_tokens", 16),
)


def _chance_of_counts(rate: Rate, old: Sequence[Case], new: Sequence[Case]) -> float:
    """The p-value of the fall, by a one-sided test of two proportions. See docs/methods.md."""
    pooled = min(rate.of([*old, *new]), 1.0)
    variance = rate.cluster * pooled * (1 - pooled) * (1 / total(old, rate.trials) + 1 / total(new, rate.trials))
    return math.erfc((rate.of(old) - rate.of(new)) / math.sqrt(2 * variance)) / 2 if variance else 1.0


def _chance_of_signs(rate: Rate, pairs: Pairs) -> float:
    """The p-value by a sign test, which sees a small fall that most cases share."""
    moves = [rate.of([new]) - rate.of([old]) for old, new in pairs]
    rises, moved = sum(move > 0 for move in moves), sum(move != 0 for move in moves)
    return sum(math.comb(moved, count) for count in range(rises + 1)) / (1 << moved)


def _fall(rate: Rate, subject: str, pairs: Pairs, alpha: float) -> list[ReportChange]:
    old, new = zip(*pairs, strict=True)
    if rate.of(new) >= rate.of(old) * (1 - SMALLEST_FALL):
        return []
    if min(_chance_of_counts(rate, old, new), _chance_of_signs(rate, pairs)) > alpha:
        return []
    return [ReportChange(f"fall in {rate.name}", subject, f"{rate.of(old):.1%} to {rate.of(new):.1%}")]


def _falls(pairs: Pairs, repeatable: bool) -> Iterator[ReportChange]:
    """Rates that fell over all cases, or else in single ones. In a `repeatable` run an overall fall needs no test."""
    alpha = FALSE_ALARM_RATE / (3 * len(RATES))
    for rate in RATES:
        measured = [pair for pair in pairs if all(getattr(case, rate.trials) for case in pair)]
        if not measured:
            continue
        overall = _fall(rate, f"{len(measured):,} cases together", measured, 1.0 if repeatable else alpha)
        yield from overall
        for pair in () if overall else measured:
            yield from _fall(rate, pair[1].label, [pair], alpha / len(measured))


def _verdict_change(old: Case | None, new: Case) -> Iterator[ReportChange]:
    before = old.verdict if old else None
    if new.verdict in BROKEN and before not in BROKEN:
        yield ReportChange("new failure", new.label, new.reason or "")
    elif new.verdict in (Verdict.NOT_EXERCISED, Verdict.UNSUPPORTED) and before in (*HELD, *BROKEN, Verdict.WAIVED):
        yield ReportChange("no longer exercised", new.label, new.reason or "")
    elif new.verdict is Verdict.WAIVED and before is not Verdict.WAIVED:
        yield ReportChange("newly waived", new.label, new.waiver or "", regression=False)
    elif new.verdict in BROKEN:
        yield ReportChange("still failing", new.label, new.reason or "", regression=False)
    elif new.verdict in HELD and before in (*RED, Verdict.WAIVED):
        yield ReportChange("fixed", new.label, regression=False)
    elif old is None:
        yield ReportChange("new case", new.label, new.verdict, regression=False)


def _outputs_differ(old: Case, new: Case) -> bool:
    return bool(old.outputs) and old.outputs != new.outputs


def _output_changes(pairs: Pairs) -> Iterator[ReportChange]:
    for old, new in pairs:
        if _outputs_differ(old, new):
            noise = Verdict.WITHIN_NOISE in (old.verdict, new.verdict)
            yield ReportChange(
                "outputs changed within noise" if noise else "outputs changed", new.label, regression=not noise
            )


def compare(old: Report, new: Report, accepted: Collection[str] = ()) -> list[ReportChange]:
    """The changes, regressions first. `accepted` holds the cases whose outputs, and so rates, may change."""
    before, after = ({case.label: case for case in report.cases} for report in (old, new))
    changes = [] if new.complete else [ReportChange("incomplete", "the new run was cut short")]
    changes += [change for case in new.cases for change in _verdict_change(before.get(case.label), case)]
    changes += [ReportChange("vanished", label) for label in before if label not in after]
    # A case that fails stops early, so its counts say nothing.
    pairs = [(before[label], case) for label, case in after.items() if label in before]
    pairs = [pair for pair in pairs if all(case.verdict in HELD for case in pair)]
    same_seed = old.environment.get("seed") == new.environment.get("seed")
    repeatable = same_seed and not old.outside and not new.outside
    intended: dict[bool, list[tuple[Case, Case]]] = {False: [], True: []}
    for pair in pairs:
        intended[same_seed and pair[1].id in accepted and _outputs_differ(*pair)].append(pair)
    if same_seed:
        changes += _output_changes(intended[False])
    else:
        changes.append(ReportChange("outputs not compared", "the seeds differ", regression=False))
    changes += _falls(intended[False], repeatable)
    for change in (*_output_changes(intended[True]), *_falls(intended[True], repeatable)):
        changes.append(replace(change, kind=f"{ACCEPTED} {change.kind}", regression=False))
    for name, value in new.environment.items():
        if old.environment.get(name, value) != value:
            changes.append(ReportChange("environment", name, f"{old.environment[name]} to {value}", regression=False))
    return sorted(changes, key=lambda change: (not change.regression, change.kind))
