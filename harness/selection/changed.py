"""The cases that a branch's changes can affect."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import CaseId

BASES = ("origin/HEAD", "origin/main", "origin/master", "main", "master")
INERT_FOLDERS = ("docs", "tests", "benchmarks", "reports", ".github", ".ci")
INERT_NAMES = ("LICENSE", ".gitignore")
INERT_SUFFIXES = (".md", ".rst", ".pyc")


def git(*args: str) -> str:
    try:
        return subprocess.run(["git", *args], capture_output=True, check=True).stdout.decode(errors="replace")
    except OSError as error:
        raise InputError(f"cannot run git: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").partition("\n")[0] or "no answer"
        raise InputError(f"git {args[0]} failed: {reason}") from error


def _fork_point(since: str | None) -> str:
    for base in [since] if since else BASES:
        try:
            return git("merge-base", "--end-of-options", base, "HEAD").strip()
        except InputError:
            continue
    tried = since or ", ".join(BASES)
    raise InputError(f"--changed: HEAD shares no history with {tried}; name the base branch with --since")


def changed_cases(ids: Sequence[str], suites: Path, since: str | None) -> list[str]:
    """A changed suite file selects its cases, prose and tests select none, and any other file may affect all."""
    root = Path(git("rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    tracked = git("-C", str(root), "diff", "--name-only", "--no-renames", "-z", _fork_point(since))
    new = git("-C", str(root), "ls-files", "--others", "--exclude-standard", "-z")
    files = set()
    for name in map(Path, filter(None, (tracked + new).split("\0"))):
        in_suites = (root / name).is_relative_to(suites)
        if in_suites and name.match("test_*.py"):
            files.add((root / name).relative_to(suites.parent).as_posix())
        elif name.suffix in INERT_SUFFIXES or name.name in INERT_NAMES:
            continue
        elif in_suites or name.parts[0] not in INERT_FOLDERS:
            return list(ids)
    return [id for id in ids if CaseId.parse(id).file in files]
