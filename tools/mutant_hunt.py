"""Finding the case that kills each mutant, with few runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tools.mutant_runs import DIED
from tools.mutations import Mutant, applied

FOLDERS = ("engine", "kernels", "harness", "suites", "golden")
_LEAST_PATIENCE, _SLOWDOWN = 60, 10
"""A mutant has hung when a case takes this many seconds, and this many times as long as the slowest clean one."""


@dataclass(frozen=True)
class Kill:
    case: str
    how: str

    def __str__(self) -> str:
        return f"{self.how} in {self.case}"


Meet = Callable[[Sequence[Mutant], Sequence[str]], Kill | None]
"""Runs cases against these mutants together, up to the first red one."""


def copy_package(source: Path, scratch: str, *ignored: str) -> Path:
    tree = Path(scratch).resolve() / "specparity"
    for folder in FOLDERS:
        shutil.copytree(source / folder, tree / folder, ignore=shutil.ignore_patterns(*ignored))
    return tree


class Runner:
    """One `mutant_runs` process, which imports torch once for all its tasks."""

    def __init__(self, clean: Path, observe: str) -> None:
        self.observe = observe
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-P", str(Path(__file__).with_name("mutant_runs.py"))]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.clean, self.process = clean, subprocess.Popen(command, text=True, env=environment, **pipes)

    def ask(self, tree: Path, **task: Any) -> dict[str, Any]:
        assert self.process.stdout
        print(json.dumps({"tree": str(tree), "observe": self.observe, **task}), file=self.process.stdin, flush=True)
        answer: dict[str, Any] = {}
        for line in self.process.stdout:
            answer |= json.loads(line)
            if "status" in answer:
                break
        if answer.get("status") in (None, -signal.SIGINT):
            raise KeyboardInterrupt
        return answer

    def meet(self, survey: dict[str, Any], mutants: Sequence[Mutant], ids: Sequence[str]) -> Kill | None:
        patience = max(_LEAST_PATIENCE, _SLOWDOWN * max(survey["seconds"].values()))
        with TemporaryDirectory() as scratch:
            tree = copy_package(self.clean, scratch)
            for file in {mutant.file for mutant in mutants}:
                own = [mutant for mutant in mutants if mutant.file == file]
                (tree / file).write_text(applied((tree / file).read_text("utf-8"), own), "utf-8")
            answer = self.ask(tree, ids=ids, patience=patience)
            if answer["problem"] == DIED:  # The machine may have been at fault, which would flatter the score.
                answer = self.ask(tree, ids=ids, patience=patience)
        return Kill(ids[min(answer["green"], len(ids) - 1)], answer["problem"]) if answer["problem"] else None

    def close(self) -> None:
        self.process.communicate()


def case_order(survey: dict[str, Any], mutant: Mutant | None = None) -> list[str]:
    """Cases that reach the line come first, and among them each test's quickest before any test's second.

    What runs on import or in a rank's process is not traced. There a suite named after the folder is the best guess.
    """
    reaching: set[str] = set()
    if mutant:
        namesakes = {id for id in survey["seconds"] if f"test_{Path(mutant.file).parent.name}" in id}
        reaching = set(survey["reach"].get(f"{mutant.file}:{mutant.line}", namesakes))
    turns, keys = Counter[object](), {}
    for id in sorted(survey["seconds"], key=survey["seconds"].get):
        group = id not in reaching, id.partition("[")[0]
        turns[group] += 1
        keys[id] = id not in reaching, turns[group]
    return sorted(keys, key=keys.__getitem__)


def _culprits(meet: Meet, mutants: Sequence[Mutant], kill: Kill | None) -> dict[Mutant, Kill]:
    if kill is None or len(mutants) == 1:
        return {mutants[0]: kill} if kill else {}
    first, second = mutants[::2], mutants[1::2]
    return _culprits(meet, first, meet(first, [kill.case])) | _culprits(meet, second, meet(second, [kill.case]))


def hunt(meet: Meet, mutants: Sequence[Mutant], ids: Sequence[str]) -> dict[Mutant, Kill]:
    """The mutants meet the cases together, and one counts as killed only once a case is red with it alone.

    One mutant can hide another, so this errs towards survivors.
    """
    kills: dict[Mutant, Kill] = {}
    while (alive := [one for one in mutants if one not in kills]) and ids and (kill := meet(alive, ids)):
        kills |= _culprits(meet, alive, kill)
        ids = ids[ids.index(kill.case) + 1 :]
    return kills
