"""What only all the runs of a case show together."""

from dataclasses import dataclass

from specparity.harness.checks.regrets import too_much_regret
from specparity.harness.subject import Subject
from specparity.harness.verdicts import Failure, Ledger


@dataclass(frozen=True)
class WholeRun:
    subject: Subject
    ledger: Ledger

    @property
    def greedy_tokens(self) -> int:
        return len(self.ledger.choices)

    def assert_regret_is_noise(self) -> None:
        self.ledger.evidence["greedy tokens of the whole run"] += self.greedy_tokens
        if finding := too_much_regret(self.ledger.choices.values(), self.subject.tolerance(self.subject.settings)):
            raise Failure(finding)
