"""What only the cases of a run show together."""

from specparity.harness.checks.regrets import too_much_regret
from specparity.harness.examiner import Examiner
from specparity.harness.verdicts import Failure, Ledger


class WholeRun:
    def __init__(self, examiner: Examiner, ledger: Ledger) -> None:
        self._examiner, self._ledger = examiner, ledger

    @property
    def greedy_tokens(self) -> int:
        return len(self._examiner.choices)

    def assert_regret_is_noise(self) -> None:
        subject = self._examiner.subject
        self._ledger.evidence["greedy tokens of the whole run"] += self.greedy_tokens
        if finding := too_much_regret(self._examiner.choices.values(), subject.tolerance(subject.settings)):
            raise Failure(finding)
