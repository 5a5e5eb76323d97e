"""Which servers are up. A call for one that is down waits for its turn, so that each starts as rarely as it can."""

import socket
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.adapters.client import Connection
from specparity.harness.adapters.registry import find_client
from specparity.harness.adapters.web import LOOPBACK, root_url
from specparity.harness.outside.command import PORT, Words
from specparity.harness.outside.config import Config
from specparity.harness.outside.effective import took_effect
from specparity.harness.outside.guard import Guard
from specparity.harness.outside.side import Side
from specparity.harness.outside.stepwise import Stepwise
from specparity.harness.outside.threads import thread_of
from specparity.harness.verdicts import Deferred


class Stage:
    def __init__(self, config: Config, *, baseline_optional: bool) -> None:
        kind = find_client(config.engine)
        self._config, self._optional = config, baseline_optional
        self.logs = log_folder(config)
        self._candidate = Side(config, config.candidate, kind, self.logs)
        self._baseline = Side(config, config.baseline, kind, self.logs) if config.baseline.given else None
        self._twin: tuple[Guard, Guard] | None = None
        """A candidate, and the baseline that it supplies."""
        self._waiting: Counter[tuple[Side, Words]] = Counter()
        self._turn = 0
        _refuse_one_server_twice(config)

    @property
    def may_defer(self) -> bool:
        command = self._candidate.command
        return self._config.in_turn or (command is not None and bool(command.axes))

    @property
    def one_model(self) -> bool:
        return self._baseline is None

    def candidate(self, settings: Settings | None = None) -> Guard:
        """Without settings, whichever candidate is up."""
        side = self._candidate
        if settings is None and side.words is not None:
            return side.guard(side.words)
        return self._guard(side, settings or self._config.settings)

    def took_effect(self, candidate: Guard, asked: Settings) -> Settings:
        command = self._candidate.command
        axes = command.axes if command else frozenset()
        return candidate.run(lambda: took_effect(candidate.client, asked, self._config.settings, axes))

    def baseline(self) -> Guard:
        if self._baseline is not None:
            if self._candidate.command is None and self._candidate.words is None:
                self.candidate()  # a baseline's client may have to match what the candidate shows
            return self._guard(self._baseline, self._config.settings)
        candidate = self.candidate()
        if self._twin is None or self._twin[0] is not candidate:
            self._twin = candidate, self._baseline_from(candidate)
        return self._twin[1]

    def either(self) -> Guard:
        """For the tokenizer, which both sides share."""
        waiting = self._config.in_turn and self._candidate.words is not None
        return self.candidate() if waiting else self.baseline()

    def let_others_finish(self) -> None:
        if self._waiting:
            raise Deferred(f"other cases wait for a server in turn {self._turn}")

    def next_turn(self) -> None:
        """Make room for the server that the most cases wait for."""
        for (side, words), _ in self._waiting.most_common(1):
            for other in self._sides() if self._config.in_turn else (side,):
                other.stop()
            side.words = words
        self._waiting.clear()
        self._turn += 1

    def close(self) -> None:
        for side in self._sides():
            side.stop()

    def _baseline_from(self, candidate: Guard) -> Guard:
        client = candidate.while_loading(candidate.client.without_speculation)
        if client is None:
            insist(self._optional, "give --baseline URL, a server without speculation, or --recording FILE")
            return Guard(Stepwise(candidate.client, by_equality=True), info=candidate.info)
        thread_of(client, thread_of(candidate.client))
        return Guard(client, self._config.options.precision)

    def _sides(self) -> tuple[Side, ...]:
        return (self._candidate,) if self._baseline is None else (self._candidate, self._baseline)

    def _guard(self, side: Side, settings: Settings) -> Guard:
        words = () if side.command is None else side.command.render(settings)
        rivals = self._sides() if self._config.in_turn else (side,)
        if side.words != words and any(rival.words is not None for rival in rivals):
            self._waiting[side, words] += 1
            raise Deferred(f"the {side.role} is not up with these settings in turn {self._turn}")
        return side.guard(words)


def log_folder(config: Config) -> Path | None:
    if config.baseline.command is None and config.candidate.command is None:
        return None
    folder = config.options.logs or Path(tempfile.mkdtemp(prefix="specparity-logs-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for role in ("baseline", "candidate"):
            (folder / f"{role}.log").unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"logs cannot be kept in {folder}: {error.strerror}") from error
    return folder


def _refuse_one_server_twice(config: Config) -> None:
    """Two URLs may be one when the sides differ in what they ask for, or never run together."""
    first, second = config.baseline.connection, config.candidate.connection
    if config.in_turn or not (first.url and second.url) or PORT in first.url + second.url:
        return
    same = _address(first) == _address(second)
    alike = (first.args, first.model) == (second.args, second.model)
    insist(not (same and alike), "the baseline and the candidate are the same server")


def _address(connection: Connection) -> httpx.URL:
    """With one name for this machine. Other names are not resolved, as one address may serve many hosts."""
    url = httpx.URL(root_url(connection.url, connection.role))
    host = url.host.rstrip(".")
    return url.copy_with(host="localhost" if host in (*LOOPBACK, "0.0.0.0", socket.gethostname().lower()) else host)
