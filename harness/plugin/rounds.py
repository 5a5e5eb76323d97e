"""Cases that wait for a server which is down run again after the others."""

from collections.abc import Callable

import pytest

from specparity.harness.plugin.outcomes import skip
from specparity.harness.plugin.stash import NEXT_TURN, OPTIONS

MOST_ROUNDS = 100
_PUT_OFF = "specparity_put_off"


class Rounds:
    """Reruns deferred cases in rounds, while a server is switched, a case ends, or one waits for something new."""

    def __init__(self) -> None:
        self._waiting: list[pytest.Item] = []
        self._waits: set[tuple[str, str]] = set()
        self._open = False
        self._broken_turn: Exception | None = None

    def put_off(self, item: pytest.Item, wait: str, report: pytest.TestReport) -> bool:
        """Defers a case to the next round. False if none will follow, which makes the wait an error."""
        if self._open:
            self._waiting.append(item)
            self._waits.add((item.nodeid, wait))
            skip(report, wait)
            setattr(report, _PUT_OFF, True)
        return self._open

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("", "", "") if hasattr(report, _PUT_OFF) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option = session.config.option
        broken = session.testsfailed and not option.continue_on_collection_errors
        if not session.config.stash[OPTIONS].outside or option.collectonly or broken or not session.items:
            return None
        items, progress = session.items, True
        for number in range(1, MOST_ROUNDS + 1):
            self._waiting, waits = [], len(self._waits)
            self._open = progress and number < MOST_ROUNDS
            self._run_round(session, items)
            if not self._waiting:
                break
            if next_turn := session.config.stash.get(NEXT_TURN, None):
                self._take(next_turn)
            progress = bool(next_turn) or len(self._waiting) < len(items) or len(self._waits) > waits
            items = self._waiting
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Fails every case that waited for a server which would not start."""
        if self._broken_turn:
            raise self._broken_turn

    def _take(self, next_turn: Callable[[], None]) -> None:
        try:
            next_turn()
        except Exception as error:
            self._broken_turn = error

    def _run_round(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        # With the session as the last item's successor, session fixtures and their servers outlive the round.
        for item, successor in zip(items, [*items[1:], session], strict=True):
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=successor)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
