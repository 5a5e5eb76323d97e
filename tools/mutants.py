"""Scores the default selection on machine-made mutants of the engine. A run that was stopped goes on where it was."""

import argparse
import compileall
import hashlib
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.core.hardware import default_workers
from specparity.harness.core.options import LEVELS
from specparity.harness.core.verdicts import Status
from tools.mutant_hunt import Kill, Runner, case_order, copy_package, hunt
from tools.mutations import Mutant, apart, sample

ROOT = Path(__file__).resolve().parents[1]
SCHEMA = 1
_ALONE = 12
"""A mutant meets this many cases by itself. Those that are left meet the whole selection together."""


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
        draft = self._file(name).with_suffix(".partial")
        draft.write_text(json.dumps({"schema": SCHEMA, "name": name, **note}), "utf-8")
        draft.replace(self._file(name))
        return note


class Scoring:
    def __init__(self, runners: Sequence[Runner], notes: Notes, selectors: list[str]) -> None:
        self.notes, self.workers, self.idle = notes, len(runners), SimpleQueue[Runner]()
        survey = notes.read("survey") or runners[0].ask(runners[0].clean, selectors=selectors)
        insist("seconds" in survey, survey["problem"])
        self.survey = notes.write("survey", survey)
        for runner in runners:
            self.idle.put(runner)

    def meet(self, mutants: Sequence[Mutant], ids: Sequence[str]) -> Kill | None:
        runner = self.idle.get()
        try:
            return runner.meet(self.survey, mutants, ids)
        finally:
            self.idle.put(runner)

    def note(self, mutant: Mutant, kill: Kill | None, settled: bool) -> dict[str, Any]:
        if settled:
            print(f"{mutant.name}: {kill or 'SURVIVED'}", flush=True)
        return self.notes.write(mutant.name, {"killed_by": kill and str(kill), "settled": settled})

    def alone(self, mutant: Mutant) -> dict[str, Any]:
        if note := self.notes.read(mutant.name):
            return note
        kill = self.meet([mutant], case_order(self.survey, mutant)[:_ALONE])
        return self.note(mutant, kill, settled=kill is not None)

    def survivors(self, mutants: Sequence[Mutant]) -> list[Mutant]:
        shares = [case_order(self.survey)[n :: self.workers] for n in range(self.workers)]
        with ThreadPoolExecutor(self.workers) as pool:
            notes = dict(zip(mutants, pool.map(self.alone, mutants), strict=True))
            for group in apart(mutant for mutant in mutants if not notes[mutant]["settled"]):
                found = pool.map(partial(hunt, self.meet, group), shares)
                kills = {mutant: kill for share in found for mutant, kill in share.items()}
                notes |= {mutant: self.note(mutant, kills.get(mutant), settled=True) for mutant in group}
        return [mutant for mutant in mutants if not notes[mutant]["killed_by"]]


def score(args: argparse.Namespace, clean: Path) -> None:
    notes, mutants = Notes.of(args.state, clean, [*args.cases, args.observe]), sample(clean, args.sample, args.seed)
    compileall.compile_dir(clean, quiet=1)
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(Runner(clean, args.observe))) for _ in range(args.workers)]
        scoring = Scoring(runners, notes, args.cases)
        survivors = scoring.survivors(mutants)
    for mutant in survivors:
        print("\n" + mutant.diff((clean / mutant.file).read_text("utf-8")), end="")
    killed, cases = len(mutants) - len(survivors), len(scoring.survey["seconds"])
    print(f"\nkilled: {killed} of {len(mutants)} ({killed / len(mutants):.1%}); seed: {args.seed}; cases: {cases}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    add = parser.add_argument
    add("--sample", type=int, default=150, metavar="N", help="how many mutants (default: 150)")
    add("--seed", type=int, default=0, metavar="S", help="chooses them")
    add("--cases", action="append", default=[], metavar="SELECTOR", help="only these cases; repeats")
    add("--observe", choices=LEVELS, default="trace", help="how much of the engine the checks see (default: trace)")
    add("--state", type=Path, default=ROOT / "reports" / "mutants", metavar="DIR", help="where finished work is kept")
    add("-n", "--workers", type=int, default=default_workers("cpu"), metavar="N", help="runs at a time")
    args = parser.parse_args()
    try:
        insist(min(args.sample, args.workers) > 0, "--sample and --workers must be positive")
        with TemporaryDirectory() as scratch:
            score(args, copy_package(ROOT, scratch, "__pycache__"))
    except (InputError, OSError) as error:
        print(f"mutants: {error}", file=sys.stderr)
        return Status.BAD_INPUT
    except KeyboardInterrupt:
        return Status.UNDECIDED
    return Status.OK


if __name__ == "__main__":
    sys.exit(main())
