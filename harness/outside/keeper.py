"""Runs a server, copies its output without the keys, and ends all its processes when standard input closes.

The harness holds the other end of that pipe, so the server stops even when the harness is killed.
Usage: keeper.py KEY_VARIABLE[,KEY_VARIABLE...] COMMAND...
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import IO

GRACE_SECONDS = 15


def copy_output(output: IO[bytes], keys: set[bytes]) -> None:
    longest_first = sorted(keys, key=len, reverse=True)  # one key may be part of another
    for line in output:
        for key in longest_first:
            line = line.replace(key, b"***")
        os.write(1, line)


def end_group(server: subprocess.Popen[bytes]) -> None:
    """Workers may outlive their parent, and hold the GPU's memory until they too are gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and server.poll() is None:
            time.sleep(0.02)
        os.killpg(server.pid, signal.SIGKILL)


def main() -> int:
    key_variables, *command = sys.argv[1:]
    try:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
        )
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}")
        return 127
    keys = {os.fsencode(os.environ.get(name, "").strip()) for name in key_variables.split(",")} - {b""}
    copier = threading.Thread(target=copy_output, args=(server.stdout, keys), daemon=True)
    copier.start()
    released = threading.Event()

    def await_release() -> None:
        os.read(0, 1)
        released.set()

    signal.signal(signal.SIGTERM, lambda *_: released.set())
    threading.Thread(target=await_release, daemon=True).start()
    while server.poll() is None and not released.wait(0.05):
        pass
    end_group(server)
    copier.join(5)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
