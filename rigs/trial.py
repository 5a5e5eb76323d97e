"""One run of `specparity` on real engines, with the outcome that it must have."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rigs.kit import Kit, write_config

BROKEN = ("failed", "engine_error")
GREEN = ("passed", "within_noise")


@dataclass(frozen=True)
class Outcome:
    status: int
    seconds: float
    cpu_seconds: float
    """Those of the harness and of the engines that it started."""
    text: str
    cases: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def having(self, verdicts: tuple[str, ...]) -> set[str]:
        return {name for name, case in self.cases.items() if case["verdict"] in verdicts}

    def __str__(self) -> str:
        verdicts = [case["verdict"] for case in self.cases.values()]
        counts = "".join(f", {verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts)))
        return f"exit {self.status} in {self.seconds:.0f} s ({self.cpu_seconds:.0f} s of CPU){counts}"


class Unexpected(Exception):
    """The harness gave a verdict that the set-up must not get."""


class Runner:
    """Runs `specparity` for one trial, and keeps the reports under the trial's name."""

    def __init__(self, kit: Kit, reports: Path, expected_only: bool) -> None:
        self.kit, self.reports, self.expected_only = kit, reports.absolute(), expected_only
        self.reports.mkdir(parents=True, exist_ok=True)
        self.programs: Path | None = None
        """A folder for the front of `PATH`."""
        self._runs = 0

    def run(self, *args: object, python_path: Path | None = None) -> Outcome:
        self._runs += 1
        folder = self.reports / str(self._runs)
        (folder / "report.json").unlink(missing_ok=True)
        outcome = self.call("run", f"--report={folder}", *args, python_path=python_path)
        if (folder / "report.json").exists():
            cases = json.loads((folder / "report.json").read_bytes())["cases"]
            outcome = replace(outcome, cases={case["id"]: case for case in cases})
        print(f"  {outcome}", flush=True)
        return outcome

    def call(self, *args: object, python_path: Path | None = None) -> Outcome:
        paths = os.pathsep.join(str(path) for path in (python_path, os.environ.get("PYTHONPATH")) if path)
        env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(self.kit.threads)}
        env |= {"PATH": f"{self.programs}{os.pathsep}{env['PATH']}"} if self.programs else {}
        command = [sys.executable, "-P", "-m", "specparity.harness.cli", *map(str, args)]
        began = os.times()
        path = self.reports / f"{self._runs}.log"
        with path.open("wb") as log:
            status = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, env=env, check=False).returncode
        ended = os.times()
        cpu = ended.children_user + ended.children_system - began.children_user - began.children_system
        return Outcome(status, ended.elapsed - began.elapsed, cpu, path.read_text("utf-8", "replace"))

    def config(self, baseline: str | None, candidate: str, extra: str = "") -> Path:
        """For the next run."""
        return write_config(self.reports / f"{self._runs + 1}.toml", baseline, candidate, extra)

    def select(self, *selectors: str) -> tuple[str, ...]:
        """Where the verdict is expected. Without `--expected-only`, the whole default selection runs."""
        return selectors if self.expected_only else ()


@dataclass(frozen=True)
class RigRun:
    name: str
    check: Callable[[Runner], None]
    short: bool = False
    """Part of `--short`, and of a run that names no trial."""
    default: bool = False
    """Part of the latter only."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Unexpected(message)


def expect_pass(outcome: Outcome) -> None:
    others = sorted(outcome.having((*BROKEN, "not_exercised")))
    expect(outcome.status == 0, f"a correct set-up must exit 0, not {outcome.status}: {others}")


def expect_failure(outcome: Outcome) -> None:
    expect(outcome.status == 1 and outcome.having(("failed",)), "a wrong set-up must have a failed case")
