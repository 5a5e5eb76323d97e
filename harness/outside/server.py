"""A server process that the harness starts, waits for and stops."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from specparity.engine.errors import InputError, insist
from specparity.harness.adapters.client import Connection
from specparity.harness.adapters.web import UNAUTHORIZED, authorization, key_advice, root_url, without_key
from specparity.harness.outside.command import PORT, Command, Words
from specparity.harness.verdicts import EngineError

NOT_RUNNABLE = 127


class Server:
    def __init__(self, command: Command, words: Words, connection: Connection, log: Path, secrets: Words) -> None:
        """`secrets` are the environment variables whose values the log must not hold."""
        port = str(_free_port())
        self.url = root_url(str(connection.url).replace(PORT, port), connection.role)
        self.log = log
        self._connection, self._health = connection, command.health
        insist(not _listening(self.url), f"something already listens at {self.url}, the {connection.role}'s address")
        words = tuple(word.replace(PORT, port) for word in words)
        env = {name: _expand(value.replace(PORT, port)) for name, value in command.env.items()}
        keeper = (sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), ",".join(secrets))
        with log.open("a", encoding="utf-8") as file:
            print("$", without_key(shlex.join(words), connection), file=file, flush=True)
            self._keeper = subprocess.Popen(
                [*keeper, *map(_expand, words)],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                cwd=command.folder,
                env=os.environ | env,
                process_group=0,  # Ctrl-C reaches the harness alone, which then stops the server
            )

    def alive(self, seconds: float = 0) -> bool:
        """Whether it is still running after this long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(seconds)
        return self._keeper.returncode is None

    def wait_until_healthy(self, seconds: float) -> None:
        role, deadline = self._connection.role, time.monotonic() + seconds
        with httpx.Client(headers=authorization(self._connection), trust_env=False) as client:
            while symptom := self._symptom(client):
                if self._keeper.poll() == NOT_RUNNABLE:
                    raise InputError(f"the {role}'s command failed: {self._last_line()}")
                if not self.alive():
                    raise EngineError(f"the {role} did not start: {self.obituary()}")
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"the {role} was not healthy within {seconds:g} s (start_timeout): {symptom}; see {self.log}"
                    )
                time.sleep(0.1)

    def obituary(self) -> str:
        return f"it ended with status {self._keeper.returncode}, after: {self._last_line()} (see {self.log})"

    def stop(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()

    def _symptom(self, client: httpx.Client) -> str | None:
        """None once the server is healthy."""
        url = f"{self.url}/{(self._health or 'health').lstrip('/')}"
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

    def _last_line(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1][:300]


def _expand(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _listening(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 2).close()
    except OSError:
        return False
    return True
