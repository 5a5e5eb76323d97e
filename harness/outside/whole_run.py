"""What only the cases of a run show together."""

from specparity.harness.bench import Bench
from specparity.harness.checks.regrets import too_much_regret
from specparity.harness.verdicts import Failure, Ledger


class WholeRun:
    def __init__(self, bench: Bench, ledger: Ledger) -> None:
        self._bench, self._ledger = bench, ledger

    @property
    def greedy_tokens(self) -> int:
        return len(self._bench.choices)

    def assert_regret_is_noise(self) -> None:
        subject = self._bench.subject
        self._ledger.evidence["greedy tokens of the whole run"] += self.greedy_tokens
        if finding := too_much_regret(self._bench.choices.values(), subject.tolerance(subject.settings)):
            raise Failure(finding)
