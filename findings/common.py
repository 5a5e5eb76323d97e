"""What the scripts share: starting a server, sending it a request, and the verdict. It needs only Python."""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.error import HTTPError

SECONDS = 900
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def text(self, route: str, **body: Any) -> str:
        """The reply to a POST of these fields, or to a GET if there are none."""
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=SECONDS) as reply:
            return str(reply.read().decode())

    def post(self, route: str, **body: Any) -> Any:
        return json.loads(self.text(route, **body))

    def outcome(self, route: str, **body: Any) -> str:
        """`answered`, an HTTP status with its message, or `no answer`."""
        try:
            self.text(route, **body)
        except HTTPError as error:
            return f"HTTP {error.code}: {error.read().decode()[:300]}"
        except OSError:
            return "no answer"
        return "answered"

    def logged(self, text: str) -> str | None:
        """The first line of its log that holds this text."""
        return next((line.strip() for line in self.log.read_text(errors="replace").splitlines() if text in line), None)


class DidNotStart(Exception):
    """Its message is the end of the log."""


@contextmanager
def serve(command: str, health: str = "/health", **env: str) -> Iterator[Server]:
    """Runs the command with `--host` and `--port` added, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*shlex.split(command), "--host", "127.0.0.1", "--port", str(port)]
    print("$", *(f"{name}={value}" for name, value in env.items()), shlex.join(words), flush=True)
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | _QUIET | env, start_new_session=True)
        server, deadline = Server(f"http://127.0.0.1:{port}", Path(log.name)), time.monotonic() + SECONDS
        try:
            while server.outcome(health) != "answered":
                if process.poll() is not None or time.monotonic() > deadline:
                    raise DidNotStart(server.log.read_text(errors="replace")[-20_000:])
                time.sleep(0.5)
            yield server
        except OSError as error:
            error.add_note(server.log.read_text(errors="replace")[-4000:])
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(compare: Callable[[], tuple[object, object]]) -> NoReturn:
    """Runs `compare` in the models' folder. It gives what is expected and what came.

    The exit status is 1 if they differ, which is the bug, 0 if they are equal, and 2 if the script could not tell.
    """
    parser = argparse.ArgumentParser(description=sys.modules[compare.__module__].__doc__)
    parser.add_argument("folder", type=Path, help="holds the models")
    folder = parser.parse_args().folder
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    try:
        os.chdir(folder)
        expected, actual = compare()
    except Exception:
        traceback.print_exc()
        sys.exit(2)
    print(f"expected: {expected}\nactual:   {actual}\nThe bug {'does not show' if expected == actual else 'shows'}.")
    sys.exit(int(expected != actual))
