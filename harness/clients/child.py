"""For an engine that is a Python library: a process that holds it, and a command that repeats a call without us."""

import contextlib
import json
import queue
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from specparity.harness.clients.calls import Refused, Row, Stalled
from specparity.harness.clients.checked import LOAD_SECONDS
from specparity.harness.core.verdicts import EngineError


class Child:
    """The worker process. It starts at the first call, and again after it has died or hung.

    It holds one object of the class `worker` in `script`, whose `load` first gets `setup`.
    """

    def __init__(self, script: Path, worker: str, setup: Mapping[str, Any], timeout: float) -> None:
        self._script, self._worker, self._setup, self._timeout = script, worker, setup, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._log: IO[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, method: str, weight: float = 1, **arguments: Any) -> Any:
        """Calls a method of the worker. `weight` stretches the timeout for a call that does the work of several."""
        with self._lock:
            if self._process is None:
                self._start()
            return self._exchange(method, arguments, self._timeout * weight)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, self._log)):
                with contextlib.suppress(OSError):
                    stream.close()

    def _start(self) -> None:
        self._log, self._lines = tempfile.TemporaryFile(), queue.SimpleQueue()  # noqa: SIM115
        # -P keeps the script's folder off the import path.
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("child_loop.py")),
            str(self._script),
            self._worker,
        ]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        threading.Thread(target=_pump, args=(self._process.stdout, self._lines), daemon=True).start()
        try:
            self._exchange("load", self._setup, LOAD_SECONDS)
        except BaseException:
            self.close()
            raise

    def _exchange(self, method: str, arguments: Mapping[str, Any], timeout: float) -> Any:
        assert self._process and self._process.stdin and self._log
        with contextlib.suppress(BrokenPipeError):  # the end of its output says the same
            self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            self._process.stdin.flush()
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            self.close()
            raise Stalled(f"{method} gave no answer within {timeout:g} s (--timeout)") from None
        if not line:
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            self.close()
            raise EngineError(f"the engine's process ended with status {status} during {method}: {''.join(last)}")
        reply = json.loads(line)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]


def rows_of(rows: list[list[list[Any]]]) -> tuple[Row, ...]:
    """Top logprobs, from a worker's JSON."""
    return tuple(tuple((token, logprob) for token, logprob in row) for row in rows)


def python_command(statements: Iterable[str]) -> str:
    return "python -c " + shlex.quote("; ".join(statements))


def literal(value: object) -> str:
    """Python source with double quotes, which the shell's single quotes leave readable."""
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(one)}" for key, one in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _pump(stream: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")
