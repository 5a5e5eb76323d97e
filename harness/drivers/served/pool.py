"""Which servers are up. A call for one that is down waits for its turn, so that each starts as rarely as it can."""

from __future__ import annotations

import socket
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.clients.checked import CheckedClient, close, opened
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.one_token import OneTokenClient
from specparity.harness.clients.registry import find_client
from specparity.harness.clients.threads import thread_of
from specparity.harness.clients.web import LOOPBACK, root_url, without_key
from specparity.harness.core.verdicts import Deferred, EngineError, Unsupported
from specparity.harness.drivers.served.command import PORT, Command, Words
from specparity.harness.drivers.served.config import EndpointConfig, ServersConfig
from specparity.harness.drivers.served.driver import took_effect
from specparity.harness.drivers.served.process import ForeignListener, Server


class ServerPool:
    def __init__(self, config: ServersConfig, *, baseline_optional: bool) -> None:
        kind = find_client(config.engine)
        self._config, self._optional = config, baseline_optional
        self.logs = log_folder(config)
        self._candidate = Endpoint(config, config.candidate, kind, self.logs)
        self._baseline = Endpoint(config, config.baseline, kind, self.logs) if config.baseline.given else None
        self._twin: tuple[CheckedClient, CheckedClient] | None = None
        """A candidate, and the baseline that it supplies."""
        self._waiting: Counter[tuple[Endpoint, Words]] = Counter()
        self._turn = 0
        _refuse_one_server_twice(config)

    @property
    def may_defer(self) -> bool:
        command = self._candidate.command
        return self._config.in_turn or (command is not None and bool(command.axes))

    @property
    def one_model(self) -> bool:
        return self._baseline is None

    def candidate(self, settings: Settings | None = None) -> CheckedClient:
        """Without settings, whichever candidate is up."""
        side = self._candidate
        if settings is None and side.words is not None:
            return side.checked(side.words)
        return self._checked(side, settings or self._config.settings)

    def took_effect(self, candidate: CheckedClient, asked: Settings) -> Settings:
        command = self._candidate.command
        axes = command.axes if command else frozenset()
        return candidate.run(lambda: took_effect(candidate.client, asked, self._config.settings, axes))

    def baseline(self) -> CheckedClient:
        if self._baseline is not None:
            if self._candidate.command is None and self._candidate.words is None:
                self.candidate()  # a baseline's client may have to match what the candidate shows
            return self._checked(self._baseline, self._config.settings)
        candidate = self.candidate()
        if self._twin is None or self._twin[0] is not candidate:
            self._twin = candidate, self._baseline_from(candidate)
        return self._twin[1]

    def either(self) -> CheckedClient:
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

    def _baseline_from(self, candidate: CheckedClient) -> CheckedClient:
        client = candidate.while_loading(candidate.client.without_speculation)
        if client is None:
            insist(self._optional, "give --baseline URL, a server without speculation, or --recording FILE")
            return CheckedClient(OneTokenClient(candidate.client, by_equality=True), info=candidate.info)
        thread_of(client, thread_of(candidate.client))
        return CheckedClient(client, self._config.options.precision)

    def _sides(self) -> tuple[Endpoint, ...]:
        return (self._candidate,) if self._baseline is None else (self._candidate, self._baseline)

    def _checked(self, side: Endpoint, settings: Settings) -> CheckedClient:
        words = () if side.command is None else side.command.render(settings)
        rivals = self._sides() if self._config.in_turn else (side,)
        if side.words != words and any(rival.words is not None for rival in rivals):
            self._waiting[side, words] += 1
            raise Deferred(f"the {side.role} is not up with these settings in turn {self._turn}")
        return side.checked(words)


def log_folder(config: ServersConfig) -> Path | None:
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


def _refuse_one_server_twice(config: ServersConfig) -> None:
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


MAX_STALLS = 3
"""After this many cases in a row have waited in vain, the rest do not wait."""
MAX_RESTARTS = 5
MAX_PORTS = 4
DYING_SECONDS = 1


class Endpoint:
    def __init__(self, config: ServersConfig, side: EndpointConfig, kind: type[Client], logs: Path | None) -> None:
        self.role, self.command = side.connection.role, side.command
        self.words: Words | None = None
        """The command that is up, and () for an engine that we only connect to."""
        self._config, self._connection, self._kind, self._logs = config, side.connection, kind, logs
        self._server: Server | None = None
        self._checked: CheckedClient | None = None
        self._failed: dict[Words, str] = {}
        self._refused: dict[Words, str] = {}
        self._delegates = False
        self._stalls = self._restarts = 0

    def checked(self, words: Words) -> CheckedClient:
        """The client for this command. A server of ours that died or hung is started again."""
        if self._checked is not None and self.words == words:
            self._recover(self._checked, words)
        if words in self._failed:
            raise EngineError(self._failed[words])
        if words in self._refused:
            raise Unsupported(self._refused[words])
        if self._checked is None or self.words != words:
            self.stop()
            self._checked = self._start(words)
            self.words = words
        return self._checked

    def stop(self) -> None:
        checked, server = self._checked, self._server
        self._checked = self._server = self.words = None
        try:
            if checked is not None:
                close(checked.client)
        finally:
            if server is not None:
                server.stop()

    def _recover(self, checked: CheckedClient, words: Words) -> None:
        stalled, broke = checked.stalled, checked.broke
        self._stalls = (0 if checked.generated else self._stalls) + stalled
        checked.stalled = checked.broke = checked.generated = False
        if self._stalls >= MAX_STALLS:
            self._failed[words] = f"{self.role}: not asked, as its last {MAX_STALLS} calls got no answer in time"
        if self._server is not None and (stalled or not self._server.alive(DYING_SECONDS * broke)):
            self._restarts += 1
            if self._restarts > MAX_RESTARTS:
                self._failed[words] = f"{self.role}: it died or hung {self._restarts} times; see {self._server.log}"
            self.stop()

    def _start(self, words: Words) -> CheckedClient:
        connection, client = self._connection, None
        try:
            if self.command is not None and self._logs is not None:
                log = self._logs / f"{self.role}.log"
                connection = replace(connection, url=self._healthy(self.command, words, log).url, log=log)
            client = self._client(connection)
            return CheckedClient(client, self._config.options.precision)
        except BaseException as error:
            if isinstance(error, EngineError):
                self._failed[words] = str(error)
            if client is not None:
                close(client)
            self.stop()
            raise

    def _healthy(self, command: Command, words: Words, log: Path) -> Server:
        """A start that loses its port to another process is made again on another."""
        for _ in range(MAX_PORTS):
            server = self._server = Server(command, words, self._connection, log, self._config.key_variables)
            try:
                server.wait_until_healthy(self._config.start_timeout, delegates=self._delegates)
                return server
            except EngineError as error:
                server.stop()
                if server.lost_its_port():
                    continue
                if isinstance(error, ForeignListener):  # it went away with the command, so it was the command's
                    self._delegates = True
                    continue
                for exception in server.exceptions():
                    if any(refusal in exception for refusal in self._kind.refusals):
                        self._refused[words] = f"the {self.role} refuses these settings: {exception}"
                        raise Unsupported(self._refused[words]) from None
                raise
        raise EngineError(f"the {self.role} did not start: other processes held its port {MAX_PORTS} times; see {log}")

    def _client(self, connection: Connection) -> Client:
        try:
            return self._kind(connection) if self._kind.concurrent else opened(lambda: self._kind(connection))
        except (InputError, EngineError):
            raise
        except Exception as error:  # a user's adapter can raise anything
            message = f"{self.role}: the adapter raised {type(error).__name__}: {error}"
            raise EngineError(without_key(message, connection)) from None
