"""Throwaway copies of installed packages, with a few edits, for the front of `PYTHONPATH`."""

import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    file: str
    """Below site-packages."""
    old: str
    """If it is empty, `new` is added at the end of the file, which need not exist."""
    new: str
    times: int = 1
    """How often `old` must occur."""

    def applied(self, text: str) -> str:
        if not self.old:
            return text + self.new
        if text.count(self.old) != self.times:
            sys.exit(f"rigs: {self.file} holds {self.old!r} {text.count(self.old)} times, not {self.times}")
        return text.replace(self.old, self.new)


def write_overlay(source: Path, folder: Path, packages: Iterable[str], edits: Iterable[Edit]) -> None:
    """Files are hard links. An edited one is replaced and not written to, so that `source` stays as it was."""
    for package in packages:
        shutil.copytree(source / package, folder / package, copy_function=os.link)
    for edit in edits:
        path = folder / edit.file
        text = edit.applied(path.read_text(encoding="utf-8") if path.exists() else "")
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text, encoding="utf-8")
