"""Runs a server, copies its output without the keys, and ends all its processes when standard input closes.

The harness holds the other end of that pipe, so the server stops even when the harness is killed.
Usage: keeper.py KEY_VARIABLE[,KEY_VARIABLE...] COMMAND...
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from typing import IO

import psutil  # type: ignore[import-untyped]

GRACE_SECONDS = 15
PR_SET_CHILD_SUBREAPER = 36


def copy_output(output: IO[bytes], keys: set[bytes]) -> None:
    longest_first = sorted(keys, key=len, reverse=True)  # one key may be part of another
    for line in output:
        for key in longest_first:
            line = line.replace(key, b"***")
        os.write(1, line)


def end_descendants(server: subprocess.Popen[bytes]) -> None:
    """Ends the server and all its workers, which may outlive it or leave its session, and hold GPU memory."""
    known = send(signal.SIGTERM, psutil.Process().children(recursive=True))
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGKILL)  # where orphans are not adopted, the group still holds most of them
    killed = send(signal.SIGKILL, [*known, *psutil.Process().children(recursive=True)])
    server.wait()
    psutil.wait_procs(killed, GRACE_SECONDS)


def send(number: int, processes: list[psutil.Process]) -> list[psutil.Process]:
    """Signals the processes, and returns those that were still there."""
    reached = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process)
    return reached


def main() -> int:
    key_variables, *command = sys.argv[1:]
    if sys.platform == "linux":  # adopt the server's orphans, so that they stay descendants of this process
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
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
    end_descendants(server)
    copier.join(5)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
