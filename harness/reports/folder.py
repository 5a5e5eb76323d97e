"""The folder of `--report`: one run writes to it at a time."""

import argparse
import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from specparity.engine.errors import InputError, insist

LOCK = ".specparity.lock"


def named_folder(words: Sequence[str], flag: str) -> tuple[Path | None, list[str]]:
    """The flag's value, and the other words. It reads a command line that the full parser refuses."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="folder", nargs="?", type=Path)
    known, others = parser.parse_known_args(words)
    return known.folder, others


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Makes the folder and locks it. The system releases the lock of a run that is killed."""
    lock, busy = folder / LOCK, f"another run is writing to {folder}; give each run a folder of its own"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("a")
    except OSError as error:
        raise InputError(f"cannot write a report to {folder}: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended just now has removed the file that was opened.
            insist(os.path.samestat(os.fstat(file.fileno()), lock.stat()), busy)
        except (BlockingIOError, FileNotFoundError):
            raise InputError(busy) from None
        except OSError:
            pass  # Some cluster file systems have no locks, and can still hold a report.
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
