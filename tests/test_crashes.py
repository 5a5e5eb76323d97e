"""A crash of the reference engine says where it happened."""

import pickle
import pkgutil
import re

import pytest

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.core.verdicts import Crash, Phase
from specparity.harness.drivers.reference.driver import PHASES, ReferenceDriver
from specparity.harness.faults.definition import wrapped


@pytest.mark.parametrize(
    ("call", "settings", "phase", "step", "function"),
    [
        ("target:Target.verify", {}, Phase.VERIFY, 2, "Target.verify"),
        ("target:Target.verify", {"graphs": True}, Phase.WARMUP, 0, "Target.verify"),
        ("target:Target.move_kv", {}, Phase.COMPACT, 2, "Target.move_kv"),
        ("worker:accept", {}, Phase.ACCEPT, 2, "accept"),
        ("stops:Stops.stop_token_end", {}, Phase.STOP, 1, "Stops.stop_token_end"),
        ("scheduler:Scheduler.longest", {}, Phase.ACCOUNTING, 1, "Scheduler.longest"),
    ],
)
def test_a_crash_names_its_step_phase_and_function(call, settings, phase, step, function):
    def spoil(call, *args):
        return call(*[None] * len(args))

    with wrapped({call: spoil}), pytest.raises(Crash) as raised:
        ReferenceDriver().run(Settings(**settings), Scenario.together(Request("r", (5, 6, 7), 8)))
    crash = pickle.loads(pickle.dumps(raised.value))
    assert (crash.finding.phase, crash.finding.step) == (phase, step)
    assert crash.finding.claim == f"the engine crashed with AttributeError in {function}"
    assert re.fullmatch(
        rf"the engine crashed .*: AttributeError: .*\n  in {function} \(\w+\.py, line \d+\)", str(crash)
    )


def test_every_call_that_marks_a_phase_exists():
    modules = {"Caches": "cache.prefixes", "Worker": "worker", "Buffers": "graphs.runner", "Stops": "stops"}
    for name in PHASES:
        assert pkgutil.resolve_name(f"specparity.engine.{modules[name.partition('.')[0]]}:{name}").__qualname__ == name
