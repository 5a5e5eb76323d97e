"""A server process that the harness starts on a free port, waits for and stops."""

import contextlib
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil  # type: ignore[import-untyped]

from specparity.engine.errors import InputError
from specparity.harness.clients.client import Connection
from specparity.harness.clients.web import UNAUTHORIZED, authorization, key_advice, root_url, without_key
from specparity.harness.core.keys import keys_in
from specparity.harness.core.verdicts import EngineError
from specparity.harness.drivers.served.command import PORT, Command, Words

NOT_RUNNABLE = 127
_CONTAINER_CLIENTS = ("docker", "podman", "nerdctl")
"""Commands whose server is run by a daemon, and so is no descendant of ours."""
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception)(?:: \S.*|$)|\bValue error, .*")
"""The last line of a traceback, or the one in which pydantic gives its reason."""
_IN_USE = re.compile("address already in use|couldn't bind HTTP server socket", re.IGNORECASE)
CHOICES = range(20000, 32000)
"""Ports for servers. They lie below 32768, where those begin that Linux may hand to other programs meanwhile."""


class ForeignListener(EngineError):
    """The port is served by a process that does not descend from the command."""


class Server:
    def __init__(self, command: Command, words: Words, connection: Connection, log: Path, secrets: Words) -> None:
        """`secrets` are the environment variables whose values the log must not hold."""
        self._claim = reserve()
        self._port: int = self._claim.getsockname()[1]
        self._chosen = PORT in str(connection.url)
        port = str(self._port)
        self.url = root_url(str(connection.url).replace(PORT, port), connection.role)
        self.log = log
        self._connection, self._health = connection, command.health
        if listening(self.url):
            self._claim.close()
            raise InputError(f"something already listens at {self.url}, the {connection.role}'s address")
        words = tuple(word.replace(PORT, port) for word in words)
        env = {name: _expand(value.replace(PORT, port)) for name, value in command.env.items()}
        keys = {f"SPECPARITY_ARGS_KEY_{number}": key for number, key in enumerate(keys_in(connection.args))}
        keeper = (sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), ",".join((*secrets, *keys)))
        with log.open("a", encoding="utf-8") as file:
            print("$", without_key(shlex.join(words), connection), file=file, flush=True)
            self._output_start = file.tell()
            self._keeper = subprocess.Popen(
                [*keeper, *map(_expand, words)],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=command.folder,
                env=os.environ | env | keys,
                process_group=0,  # Ctrl-C reaches the harness alone, which then stops the server
            )

    def alive(self, seconds: float = 0) -> bool:
        """Whether it is still running after this long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)
        return self._keeper.returncode is None

    def wait_until_healthy(self, seconds: float, *, delegates: bool = False) -> None:
        """Polls the health path. With `delegates`, another process may run the server, as under `srun`."""
        role, deadline = self._connection.role, time.monotonic() + seconds
        with httpx.Client(headers=authorization(self._connection), trust_env=False) as client:
            while symptom := self._symptom(client, delegates):
                if self._keeper.poll() == NOT_RUNNABLE:
                    raise InputError(f"the {role}'s command failed: {self._cause()}")
                if not self.alive():
                    status = f"it ended with status {self._keeper.returncode}, after: {self._cause()}"
                    raise EngineError(f"the {role} did not start: {status} (see {self.log})")
                if time.monotonic() > deadline:
                    after = f", after: {self._cause()}" if self.exceptions() else ""
                    late = f"the {role} was not healthy within {seconds:g} s (start_timeout)"
                    raise EngineError(f"{late}: {symptom}{after}; see {self.log}")
                time.sleep(0.1)

    def exceptions(self) -> list[str]:
        """The exception lines that this start has printed, apart from warnings."""
        return [found[0] for line in self._lines() if "WARNING" not in line and (found := _EXCEPTION.search(line))]

    def stop(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()
        self._claim.close()

    def lost_its_port(self) -> bool:
        """Whether another process took the port. Call it after `stop`, when any listener there is not ours."""
        return self._chosen and (listening(self.url) or any(map(_IN_USE.search, self._lines())))

    def _symptom(self, client: httpx.Client, delegates: bool) -> str | None:
        """Why the server is not healthy yet, or None. A foreign process on the port gets no request, and so no key."""
        url = f"{self.url}/{(self._health or 'health').lstrip('/')}"
        if not listening(self.url):
            return f"{url} gave no answer"
        if self._chosen and not delegates and not self._may_be_listening():
            raise ForeignListener(f"another process listens at {self.url}, the {self._connection.role}'s address")
        try:
            response = client.get(url)
            if response.status_code == 404 and self._health is None:
                response = client.get(url := f"{self.url}/v1/models")
        except httpx.HTTPError:
            return f"{url} gave no answer"
        symptom = f"{url} answered HTTP {response.status_code}"
        if response.status_code in UNAUTHORIZED:  # no wait mends that
            raise EngineError(f"{self._connection.role}: {symptom}: {key_advice(self._connection)}")
        return None if response.is_success else symptom

    def _may_be_listening(self) -> bool:
        for process in psutil.Process(self._keeper.pid).children(recursive=True) if self.alive() else ():
            try:
                sockets = process.net_connections("tcp")
                if process.name() in _CONTAINER_CLIENTS or any(one.laddr.port == self._port for one in sockets):
                    return True
            except psutil.AccessDenied:  # as under sudo
                return True
            except psutil.NoSuchProcess:
                continue
        return False

    def _cause(self) -> str:
        """The last two exceptions, without those in which a parent only points to its worker's root cause."""
        found = [exception for exception in self.exceptions() if "root cause" not in exception]
        found = found or [line for line in self._lines() if "error" in line.lower()] or self._lines()[-1:]
        return "; earlier: ".join(line[:300] for line in list(dict.fromkeys(reversed(found)))[:2]) or "no output"

    def _lines(self) -> list[str]:
        text = self.log.read_bytes()[self._output_start :].decode(errors="replace")
        return [line.strip() for line in text.splitlines() if line.strip()]


def _expand(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))


def reserve() -> socket.socket:
    """Claims a free TCP port by holding the UDP port of that number, so that no other run picks it."""
    for port in random.SystemRandom().sample(CHOICES, 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            return claim
        except OSError:
            claim.close()
    raise EngineError(f"no port from {CHOICES.start} to {CHOICES.stop - 1} is free; give the server's `url`")


def listening(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 2).close()
    except OSError:
        return False
    return True
