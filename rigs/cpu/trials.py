"""The ready configurations on both engines as released, and with one bug planted at a time."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import product

from rigs.cpu.engines import ENGINES, SGLANG, VLLM, Engine, launcher
from rigs.cpu.overlays import Edit
from rigs.cpu.plants import PLANTS, Plant
from rigs.trial import BROKEN, RigRun, Runner, expect, expect_failure, expect_pass
from specparity.harness.core.checkpoints import FAMILIES
from specparity.harness.judging.trial import load_trial

DEEP_TREES = {"suites/test_acceptance.py::test_batched[topk=4,num_steps=5,num_draft_tokens=16]"}
KNOWN_BUGS = {("vllm", "qwen3_5")}
NEED_A_GPU = {("sglang", "qwen3"), ("sglang", "gemma4")}
"""docs/families.md gives the reasons for both."""


def _config(runner: Runner, engine: Engine, planted: tuple[Edit, ...]) -> str:
    models = runner.reports / "models"
    shutil.rmtree(models, ignore_errors=True)
    expect(runner.call("models", models).status == 0, "the models were not written")
    runner.programs = launcher(runner.kit, engine, planted)
    return f"--config={models / f'{engine.name}-cpu.toml'}"


def _as_released(engine: Engine, waived: set[str], runner: Runner) -> None:
    outcome = runner.run(_config(runner, engine, ()))
    expect_pass(outcome)
    expect(outcome.having(("waived",)) == waived, f"the waived cases must be {sorted(waived)}")
    others = sorted(outcome.cases.keys() - waived - outcome.having(("passed",)))
    expect(not others, f"in float32 these must pass exactly: {others}")


def _planted(plant: Plant, runner: Runner) -> None:
    outcome = runner.run(_config(runner, plant.engine, (plant.edit,)), plant.case)
    reasons = [outcome.cases[case]["reason"] for case in outcome.having(BROKEN)]
    expect(outcome.status == 1 and reasons, f"{plant.case} must go red")
    print(f"  {reasons[0]}", flush=True)
    expect(plant.claim in reasons[0], f"the failure must say: {plant.claim}")


def _explored(plant: Plant, runner: Runner) -> None:
    """It is told neither the case nor the settings."""
    shutil.rmtree(found := runner.reports / "found", ignore_errors=True)
    outcome = runner.call("explore", _config(runner, plant.engine, (plant.edit,)), "--minutes=10", f"--out={found}")
    expect(outcome.status == 1, f"it must be found within 10 minutes: {outcome}")
    (path,) = found.glob("*.json")
    print(f"  {outcome}: {json.loads(path.read_bytes())['note']}", flush=True)
    expect(len(load_trial(path).scenario.requests) <= 3, "it must be narrowed to at most three requests")
    expect(runner.call("replay", path, _config(runner, plant.engine, ())).status == 0, "the release must not have it")


def _family(engine: Engine, family: str, runner: Runner) -> None:
    models = runner.reports / "models"
    shutil.rmtree(models, ignore_errors=True)
    expect(runner.call("models", models, "--family", family).status == 0, "the models were not written")
    runner.programs = launcher(runner.kit, engine)
    for config in sorted(models.glob(f"{engine.name}*-cpu.toml")):
        outcome = runner.run(f"--config={config}")
        (expect_failure if (engine.name, family) in KNOWN_BUGS else expect_pass)(outcome)


def trials() -> Iterator[RigRun]:
    for name, engine in ENGINES.items():
        waived = DEEP_TREES if engine.name == "sglang" else set()
        yield RigRun(f"{name}-ready", partial(_as_released, engine, waived), default=name == engine.name)
    for engine, family in product((SGLANG, VLLM), FAMILIES):
        if (engine.name, family) not in NEED_A_GPU:
            yield RigRun(f"{engine.name}-family-{family}", partial(_family, engine, family))
    for plant in PLANTS:
        yield RigRun(f"{plant.engine.name}-planted-{plant.name}", partial(_planted, plant))
        yield RigRun(f"{plant.engine.name}-explored-{plant.name}", partial(_explored, plant))
