"""One side of the comparison: its client, and the server behind it when that is ours to start."""

from dataclasses import replace
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.adapters.client import Client, Connection
from specparity.harness.adapters.web import without_key
from specparity.harness.outside.command import Command, Words
from specparity.harness.outside.config import Config, SideConfig
from specparity.harness.outside.guard import Guard, close, opened
from specparity.harness.outside.server import ForeignListener, Server
from specparity.harness.verdicts import EngineError, Unsupported

MAX_STALLS = 3
"""After this many cases in a row have waited in vain, the rest do not wait."""
MAX_RESTARTS = 5
MAX_PORTS = 4
DYING_SECONDS = 1


class Side:
    def __init__(self, config: Config, side: SideConfig, kind: type[Client], logs: Path | None) -> None:
        self.role, self.command = side.connection.role, side.command
        self.words: Words | None = None
        """The command that is up, and () for an engine that we only connect to."""
        self._config, self._connection, self._kind, self._logs = config, side.connection, kind, logs
        self._server: Server | None = None
        self._guard: Guard | None = None
        self._failed: dict[Words, str] = {}
        self._refused: dict[Words, str] = {}
        self._delegates = False
        self._stalls = self._restarts = 0

    def guard(self, words: Words) -> Guard:
        """The client for this command. A server of ours that died or hung is started again."""
        if self._guard is not None and self.words == words:
            self._recover(self._guard, words)
        if words in self._failed:
            raise EngineError(self._failed[words])
        if words in self._refused:
            raise Unsupported(self._refused[words])
        if self._guard is None or self.words != words:
            self.stop()
            self._guard = self._start(words)
            self.words = words
        return self._guard

    def stop(self) -> None:
        guard, server = self._guard, self._server
        self._guard = self._server = self.words = None
        try:
            if guard is not None:
                close(guard.client)
        finally:
            if server is not None:
                server.stop()

    def _recover(self, guard: Guard, words: Words) -> None:
        stalled, broke = guard.stalled, guard.broke
        self._stalls = (0 if guard.generated else self._stalls) + stalled
        guard.stalled = guard.broke = guard.generated = False
        if self._stalls >= MAX_STALLS:
            self._failed[words] = f"{self.role}: not asked, as its last {MAX_STALLS} calls got no answer in time"
        if self._server is not None and (stalled or not self._server.alive(DYING_SECONDS * broke)):
            self._restarts += 1
            if self._restarts > MAX_RESTARTS:
                self._failed[words] = f"{self.role}: it died or hung {self._restarts} times; see {self._server.log}"
            self.stop()

    def _start(self, words: Words) -> Guard:
        connection, client = self._connection, None
        try:
            if self.command is not None and self._logs is not None:
                log = self._logs / f"{self.role}.log"
                connection = replace(connection, url=self._healthy(self.command, words, log).url, log=log)
            client = self._client(connection)
            return Guard(client, self._config.options.precision)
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
