"""Scores the default selection on machine-made mutants of the engine. A run that was stopped goes on where it was."""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.hardware import default_workers
from specparity.harness.status import Status
from tools.mutations import Mutant, sample

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("engine", "kernels", "harness", "suites", "golden")
SCHEMA = 1
_LEAST_PATIENCE, _SLOWDOWN = 120, 10
"""A mutant has hung when a case takes this many seconds, and this many times as long as the slowest clean one."""


def copy_package(source: Path, scratch: str) -> Path:
    tree = Path(scratch).resolve() / "specparity"
    for folder in FOLDERS:
        shutil.copytree(source / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return tree


def ask(tree: Path, /, **task: Any) -> dict[str, Any]:
    """What `mutant_runs` answers on that copy, or how its process died."""
    environment = os.environ | {"PYTHONPATH": str(tree.parent), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", str(Path(__file__).with_name("mutant_runs.py"))]
    done = subprocess.run(command, input=json.dumps(task), capture_output=True, text=True, env=environment)
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    if done.returncode == 0:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    last_words = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    return {"problem": "hung" if "Timeout (" in done.stderr else f"died: {last_words}"}


@dataclass(frozen=True)
class Notes:
    """Finished work, in a folder named after all that decides it."""

    folder: Path

    @classmethod
    def of(cls, parent: Path, tree: Path, selectors: list[str]) -> "Notes":
        digest = hashlib.sha256(repr((SCHEMA, selectors)).encode())
        for file in sorted(filter(Path.is_file, tree.rglob("*"))):
            digest.update(file.relative_to(tree).as_posix().encode() + file.read_bytes())
        (folder := parent / digest.hexdigest()[:16]).mkdir(parents=True, exist_ok=True)
        return cls(folder)

    def _file(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"

    def read(self, name: str) -> dict[str, Any] | None:
        return dict(json.loads(self._file(name).read_bytes())) if self._file(name).exists() else None

    def write(self, name: str, note: dict[str, Any]) -> dict[str, Any]:
        partial = self._file(name).with_suffix(".partial")
        partial.write_text(json.dumps({"schema": SCHEMA, "name": name, **note}), "utf-8")
        partial.replace(self._file(name))
        return note


def case_order(mutant: Mutant, survey: dict[str, Any]) -> list[str]:
    """Cases that reach the line come first, and among them each test's quickest before any test's second."""
    reaching, turns, ranks = set(survey["reach"].get(f"{mutant.file}:{mutant.line}", ())), Counter[object](), {}
    for id in sorted(survey["seconds"], key=survey["seconds"].get):
        group = id not in reaching, id.partition("[")[0]
        turns[group] += 1
        ranks[id] = id not in reaching, turns[group]
    return sorted(ranks, key=ranks.__getitem__)


def killer(mutant: Mutant, clean: Path, ids: list[str], patience: float) -> str | None:
    with TemporaryDirectory() as scratch:
        tree = copy_package(clean, scratch)
        (tree / mutant.file).write_text(mutant.apply((clean / mutant.file).read_text("utf-8")), "utf-8")
        answer = ask(tree, ids=ids, patience=patience)
    return answer.get("problem") or answer.get("killed_by")


def surveyed(clean: Path, notes: Notes, selectors: list[str]) -> dict[str, Any]:
    survey = notes.read("survey") or ask(clean, tree=str(clean), selectors=selectors)
    insist("problem" not in survey, survey.get("problem", ""))
    return notes.write("survey", survey)


def score(args: argparse.Namespace, clean: Path) -> None:
    notes = Notes.of(args.state, clean, args.cases)
    survey, mutants = surveyed(clean, notes, args.cases), sample(clean, args.sample, args.seed)
    patience = max(_LEAST_PATIENCE, _SLOWDOWN * max(survey["seconds"].values()))

    def survives(mutant: Mutant) -> bool:
        note, ids = notes.read(mutant.name) or {"killed_by": None, "met": 0}, case_order(mutant, survey)[: args.depth]
        if not note["killed_by"] and (rest := ids[note["met"] :]):
            note = notes.write(mutant.name, {"killed_by": killer(mutant, clean, rest, patience), "met": len(ids)})
        print(f"{mutant.name}: {note['killed_by'] or 'SURVIVED'}", flush=True)
        return not note["killed_by"]

    with ThreadPoolExecutor(args.workers) as pool:
        survivors = [mutant for mutant, alive in zip(mutants, pool.map(survives, mutants), strict=True) if alive]
    for mutant in survivors:
        print("\n" + mutant.diff((clean / mutant.file).read_text("utf-8")), end="")
    killed, cases = len(mutants) - len(survivors), len([*survey["seconds"]][: args.depth])
    print(f"\nkilled: {killed} of {len(mutants)} ({killed / len(mutants):.1%}); seed: {args.seed}; cases: {cases}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    add = parser.add_argument
    add("--sample", type=int, default=150, metavar="N", help="how many mutants (default: 150)")
    add("--seed", type=int, default=0, metavar="S", help="chooses them")
    add("--cases", action="append", default=[], metavar="SELECTOR", help="only these cases; repeats")
    add("--depth", type=int, metavar="N", help="each mutant meets its N most promising cases (default: all)")
    add("--state", type=Path, default=ROOT / "reports" / "mutants", metavar="DIR", help="where finished work is kept")
    add("-n", "--workers", type=int, default=default_workers("cpu"), metavar="N", help="mutants at a time")
    args = parser.parse_args()
    try:
        insist(min(args.sample, args.workers) > 0, "--sample and --workers must be positive")
        insist(args.depth is None or args.depth > 0, "--depth must be positive")
        with TemporaryDirectory() as scratch:
            score(args, copy_package(ROOT, scratch))
    except (InputError, OSError) as error:
        print(f"mutants: {error}", file=sys.stderr)
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        return Status.UNDECIDED
    return Status.OK


if __name__ == "__main__":
    sys.exit(main())
