"""Which servers are up, and starting them again when they die.

A case that needs a server with other flags is deferred until that server's turn, so that each starts once.
"""

from __future__ import annotations

import socket
import tempfile
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.clients.checked import CheckedClient, close_client, open_client
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.one_token import OneTokenClient
from specparity.harness.clients.registry import find_client
from specparity.harness.clients.threads import results, started, thread_of
from specparity.harness.clients.web import LOOPBACK, root_url, without_key
from specparity.harness.core import hardware
from specparity.harness.core.verdicts import Deferred, EngineError, Unsupported
from specparity.harness.drivers.served.command import PORT, Command, Words
from specparity.harness.drivers.served.config import EndpointConfig, ServersConfig
from specparity.harness.drivers.served.probing import with_probe
from specparity.harness.drivers.served.process import ForeignListener, Server

MAX_STALLS = 3
"""After this many timeouts in a row, further cases fail at once."""
MAX_RESTARTS = 5
MAX_PORTS = 4
DYING_SECONDS = 1


class ServerPool:
    def __init__(self, config: ServersConfig, *, baseline_optional: bool) -> None:
        self.config, self._optional, self.logs = config, baseline_optional, _log_folder(config)
        self.kind = find_client(config.engine)
        slots = min(config.servers, hardware.default_workers("cpu")) if config.candidate.command else 1
        self._slots = [Endpoint(config, config.candidate, self.kind, self.logs, number) for number in range(slots)]
        self._candidate = self._slots[0]
        self._baseline = Endpoint(config, config.baseline, self.kind, self.logs) if config.baseline.given else None
        self._twin: tuple[CheckedClient, CheckedClient] | None = None
        """A candidate, and the baseline client that its `without_speculation` gave."""
        self._turns: dict[Endpoint, Words] = {}
        """The command that each endpoint may run now."""
        self._waiting: dict[tuple[Endpoint, Words], tuple[bool, bool, int]] = {}
        """The commands that deferred cases need, each ranked by the features that it switches on."""
        self._demand: Counter[tuple[Endpoint, Words]] = Counter()
        self._ranks: dict[Endpoint, tuple[bool, bool, int]] = {}
        self.turn = self.starts = 0
        _refuse_one_server_twice(config)

    @property
    def may_defer(self) -> bool:
        return self.config.in_turn or self._gathers or bool(self.config.axes)

    @property
    def _gathers(self) -> bool:
        """Whether no server starts until every case has said which it needs. That is possible on the bundled models."""
        return self.config.bundled and self._candidate.command is not None

    @property
    def room(self) -> int:
        """How many candidates may be up at once."""
        return len(self._slots)

    @property
    def one_model(self) -> bool:
        return self._baseline is None

    def candidate(self, settings: Settings | None = None) -> CheckedClient:
        """The candidate's client for these settings, or without settings for whichever candidate is up."""
        if settings is None and self._candidate in self._turns:
            return self._candidate.connect(self._turns[self._candidate])
        return self._connect(self._candidate, settings or self.config.settings)

    def baseline(self) -> CheckedClient:
        if self._baseline is not None:
            if self._candidate.command is None and self._candidate not in self._turns:
                self.candidate()  # A baseline's client may have to match what the candidate shows.
            return self._connect(self._baseline, self.config.settings)
        candidate = self.candidate()
        if self._twin is None or self._twin[0] is not candidate:
            self._twin = candidate, self._baseline_from(candidate)
        return self._twin[1]

    def either(self) -> CheckedClient:
        """A client that is up, for the tokenizer, which both servers share."""
        return self.candidate() if self.config.in_turn and self._candidate in self._turns else self.baseline()

    def next_turn(self) -> None:
        """Makes room for the waiting servers with the most features, as their cases go on to need plainer ones."""
        wanted = sorted(self._waiting, key=self._waiting.__getitem__, reverse=True)
        if len(self._slots) > 1:  # The more cases wait for a server, the more further needs it will bring to light.
            wanted.sort(key=self._demand.__getitem__, reverse=True)
        del wanted[len(self._slots) :]
        # Free slots go first, and then those of the richest servers, which no later case compares with.
        slots = sorted(self._slots, key=lambda slot: self._ranks.get(slot, (True, True, 1 << 30)), reverse=True)
        places = [
            (slot if one is self._candidate else one, words) for slot, (one, words) in zip(slots, wanted, strict=False)
        ]
        self._stop({rival for endpoint, _ in places for rival in self._rivals(endpoint)})
        for (endpoint, words), key in zip(places, wanted, strict=True):
            self._turns[endpoint], self._ranks[endpoint] = words, self._waiting[key]
        if len(places) > 1:
            with suppress(InputError, EngineError, Unsupported):  # The cases that need such a server will say why.
                results([started(partial(endpoint.connect, words)) for endpoint, words in places])
        self._waiting.clear()
        self._demand.clear()
        self.turn, self.starts = self.turn + bool(places), self.starts + len(places)

    def last_exceptions(self) -> list[str]:
        """The last exception in the log of each server of ours that has died."""
        return [line for endpoint in self._endpoints for line in endpoint.last_exception()]

    def forgive(self) -> None:
        """Forgets earlier crashes and hangs, for a caller that provokes them on purpose."""
        for endpoint in self._endpoints:
            endpoint.stalls = endpoint.restarts = 0

    def close(self) -> None:
        self._stop(self._endpoints)

    @property
    def _endpoints(self) -> list[Endpoint]:
        return [*self._slots, self._baseline] if self._baseline else self._slots

    def _stop(self, endpoints: Collection[Endpoint]) -> None:
        for endpoint in endpoints:
            self._turns.pop(endpoint, None)
        if len(self._slots) > 1:
            results([started(endpoint.stop) for endpoint in endpoints])
        else:
            for endpoint in endpoints:
                endpoint.stop()

    def _baseline_from(self, candidate: CheckedClient) -> CheckedClient:
        client = candidate.while_loading(candidate.client.without_speculation)
        if client is None:
            insist(self._optional, "give --baseline URL, a server without speculation, or --recording FILE")
            return CheckedClient(OneTokenClient(candidate.client, by_equality=True), info=candidate.info)
        thread_of(client, thread_of(candidate.client))
        return CheckedClient(client, self.config.options.precision)

    def _rivals(self, endpoint: Endpoint) -> tuple[Endpoint, ...]:
        """The endpoints that must be down before this one starts."""
        return (self._candidate, self._baseline) if self.config.in_turn and self._baseline else (endpoint,)

    def _connect(self, endpoint: Endpoint, settings: Settings) -> CheckedClient:
        words = () if endpoint.command is None else endpoint.command.render(settings)
        if not (self._gathers or self._turns.keys() & self._rivals(endpoint)):
            self._turns[endpoint] = words
        for slot in self._slots if endpoint is self._candidate else [endpoint]:
            if self._turns.get(slot) == words:
                try:
                    return slot.connect(words)
                finally:
                    if slot.words is None and not self._gathers:  # It did not start, so another may.
                        del self._turns[slot]
        settings = settings if endpoint is self._candidate else settings.as_plain()
        extras = sum(getattr(settings, axis) != getattr(settings.as_bare(), axis) for axis in self.config.axes)
        rank = (settings.drafter is not None, settings.topk > 1, extras)
        self._waiting[endpoint, words] = min(rank, self._waiting.get((endpoint, words), rank))
        self._demand[endpoint, words] += 1
        raise Deferred(f"the {endpoint.role} is not up with these settings in turn {self.turn}")


def _log_folder(config: ServersConfig) -> Path | None:
    if config.baseline.command is None and config.candidate.command is None:
        return None
    folder = config.options.logs or Path(tempfile.mkdtemp(prefix="specparity-logs-"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("baseline", "candidate", *(f"candidate-{slot}" for slot in range(2, config.servers + 1))):
            (folder / f"{name}.log").unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"logs cannot be kept in {folder}: {error.strerror}") from error
    return folder


def _refuse_one_server_twice(config: ServersConfig) -> None:
    """Refuses one URL for both endpoints, unless they ask for different things or never run together."""
    first, second = config.baseline.connection, config.candidate.connection
    if config.in_turn or not (first.url and second.url) or PORT in first.url + second.url:
        return
    same = _address(first) == _address(second)
    alike = (first.args, first.model) == (second.args, second.model)
    insist(not (same and alike), "the baseline and the candidate are the same server")


def _address(connection: Connection) -> httpx.URL:
    """The URL with one name for this machine. Other names are not resolved, as one address may serve many hosts."""
    url = httpx.URL(root_url(connection.url, connection.role))
    host = url.host.rstrip(".")
    return url.copy_with(host="localhost" if host in (*LOOPBACK, "0.0.0.0", socket.gethostname().lower()) else host)


class Endpoint:
    """The baseline or the candidate: its client, and its server if that is ours to start."""

    def __init__(
        self, config: ServersConfig, endpoint: EndpointConfig, kind: type[Client], logs: Path | None, slot: int = 0
    ) -> None:
        self.role, self.command = endpoint.connection.role, endpoint.command
        self.words: Words | None = None
        """The command that is up, and () for an engine that we only connect to."""
        self._config, self._connection, self._kind, self._logs = config, endpoint.connection, kind, logs
        self._server: Server | None = None
        self._checked: CheckedClient | None = None
        self._failed: dict[Words, str] = {}
        self._refused: dict[Words, str] = {}
        self._log_name = f"{self.role}-{slot + 1}.log" if slot else f"{self.role}.log"
        self._traces = ExitStack()
        self._delegates = False
        self.stalls = self.restarts = 0

    def connect(self, words: Words) -> CheckedClient:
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
                close_client(checked.client)
        finally:
            if server is not None:
                server.stop()
            self._traces.close()

    def last_exception(self) -> list[str]:
        broke = self._checked is not None and self._checked.broke
        return self._server.exceptions()[-1:] if self._server and not self._server.alive(DYING_SECONDS * broke) else []

    def _recover(self, checked: CheckedClient, words: Words) -> None:
        stalled, broke = checked.stalled, checked.broke
        self.stalls = (0 if checked.generated else self.stalls) + stalled
        checked.stalled = checked.broke = checked.generated = False
        if self.stalls >= MAX_STALLS:
            self._failed[words] = f"{self.role}: not asked, as its last {MAX_STALLS} calls got no answer in time"
        if self._server is not None and (stalled or not self._server.alive(DYING_SECONDS * broke)):
            self.restarts += 1
            if self.restarts > MAX_RESTARTS:
                self._failed[words] = f"{self.role}: it died or hung {self.restarts} times; see {self._server.log}"
            self.stop()

    def _start(self, words: Words) -> CheckedClient:
        connection, client = self._connection, None
        try:
            if self.command is not None and self._logs is not None:
                command, log = self.command, self._logs / self._log_name
                if self._config.probe and self._kind.probe and connection.trace is None:
                    folder = Path(self._traces.enter_context(tempfile.TemporaryDirectory(prefix="specparity-trace-")))
                    command = replace(command, env=with_probe(command.env, self._kind.probe, folder))
                    connection = replace(connection, trace=folder)
                connection = replace(
                    connection, url=self._healthy(command, words, log).url, log=log, folder=command.folder
                )
            client = self._client(connection)
            return CheckedClient(client, self._config.options.precision)
        except BaseException as error:
            if isinstance(error, EngineError):
                self._failed[words] = str(error)
            if client is not None:
                close_client(client)
            self.stop()
            raise

    def _healthy(self, command: Command, words: Words, log: Path) -> Server:
        """Starts the server and waits for it. If another process takes its port, it is started again on another."""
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
            return self._kind(connection) if self._kind.concurrent else open_client(lambda: self._kind(connection))
        except (InputError, EngineError):
            raise
        except Exception as error:  # a user's client can raise anything
            message = f"{self.role}: the adapter raised {type(error).__name__}: {error}"
            raise EngineError(without_key(message, connection)) from None
