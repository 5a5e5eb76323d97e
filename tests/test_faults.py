"""Planting faults, and whether they behave as their bugs did."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest

from specparity.engine import tree
from specparity.engine.errors import InputError
from specparity.engine.trace import Decoded
from specparity.harness import Request, Scenario, Settings
from specparity.harness.checks.judge import judge
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Failure
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.faults.definition import BrokenWrapper, Fault, wrapped
from specparity.harness.faults.planting import catalogue, planted
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.prompts.tiny import tiny_prompts

TREE = Settings(topk=4, graphs=True, graph_sizes=(1, 2))
DEVICES = [
    pytest.param({}, id="cpu"),
    pytest.param({"device": "cuda", "dtype": "bfloat16", "backend": "triton"}, id="cuda", marks=pytest.mark.gpu),
]
SGLANG = [
    name
    for name, change in catalogue().items()
    if isinstance(change, Fault) and change.source.endswith(("sglang#26866", "sglang#27545"))
]


@pytest.fixture(scope="module")
def subject():
    return reference_subject(Options())


@pytest.fixture(scope="module")
def play():
    adapter = ReferenceDriver()

    def run(settings, scenario, *faults):
        with planted(faults):
            return adapter.run(settings, scenario)

    return run


def batch(size, tokens=12):
    prompts = tiny_prompts().short[:size]
    return Scenario.together(*(Request(f"r{n}", one, tokens, ignore_eos=True) for n, one in enumerate(prompts)))


def bad_rows(run):
    return {
        row for step in run.trace.of(Decoded) for row, finite in enumerate(step.finite["draft_extend"]) if not finite
    }


def trees(run):
    return [step.tree for step in run.trace.of(Decoded)]


@pytest.mark.parametrize("device", DEVICES)
def test_qo_indptr_sends_a_nan_into_a_draft_at_batch_size_two(play, device):
    run = play(replace(TREE, **device), batch(2), "qo-indptr-stride")
    assert {step.request for step in run.trace.of(Decoded) if any(map(math.isnan, step.tree.scores))} == {"r1"}


@pytest.mark.parametrize("device", DEVICES)
def test_qo_indptr_spoils_only_unused_rows_at_batch_size_one(play, device):
    settings = replace(TREE, **device)
    run, clean = play(settings, batch(1), "qo-indptr-stride"), play(settings, batch(1))
    assert bad_rows(run) == set(range(settings.num_steps + 1, settings.shape.num_draft_tokens))
    assert (run.outputs, trees(run)) == (clean.outputs, trees(clean))


@pytest.mark.parametrize("device", DEVICES)
def test_qo_indptr_is_clean_in_eager_mode(play, device):
    settings = replace(TREE, graphs=False, **device)
    run, clean = play(settings, batch(2), "qo-indptr-stride"), play(settings, batch(2))
    assert (bad_rows(run), run.outputs, trees(run)) == (set(), clean.outputs, trees(clean))


@pytest.mark.parametrize("settings", [Settings(topk=4), Settings(strict=False)], ids=["nan", "stale"])
def test_the_prefix_fault_lowers_acceptance_and_changes_no_token(play, settings):
    scenario = Scenario.in_turn(*(Request(id, tiny_prompts().long[0], 32, ignore_eos=True) for id in ("cold", "warm")))
    cold, warm = play(settings, scenario, "prefix-not-backed-by-draft").outputs.values()
    assert warm.cached_tokens and warm.tokens == cold.tokens
    assert warm.acceptance.accepted < cold.acceptance.accepted


@pytest.mark.parametrize("name", SGLANG)
def test_sglangs_compaction_faults_are_caught_under_overlap(subject, play, name):
    settings = replace(TREE, overlap=True, graph_sizes=(3,), target="moe" if "routing" in name else "dense")
    with pytest.raises(Failure) as failure:
        judge(subject, play(settings, batch(3), name))
    assert failure.value.finding.phase is catalogue()[name].phase


@pytest.mark.parametrize("name", SGLANG)
def test_sglangs_compaction_faults_leave_a_chain_alone(subject, play, name):
    assert judge(subject, play(replace(TREE, topk=1, graph_sizes=(2,)), batch(2, 8), name)).evidence["accepted drafts"]


def test_every_change_can_be_planted_and_is_taken_out_again():
    before = dict(vars(tree))
    with planted(catalogue()):
        assert vars(tree) != before
    assert vars(tree) == before
    assert len(SGLANG) == 7 and all(change.description for change in catalogue().values())


def test_an_unknown_name_gets_its_near_matches():
    with pytest.raises(InputError, match="the nearest: kv-not-moved"), planted(["kv-not-move"]):
        pass


@pytest.mark.parametrize(
    ("wrapper", "broken"),
    [
        (lambda call, tree, choices: 1 / 0, True),
        (lambda call, tree, choices: call(tree), True),
        (lambda call, tree, choices: call(tree, choices[:, :1]), False),
    ],
)
def test_a_wrappers_own_error_is_told_from_the_engines(play, wrapper, broken):
    with wrapped({"worker:accept": wrapper}), pytest.raises(EngineError) as error:
        play(Settings(), batch(1))
    assert isinstance(error.value, BrokenWrapper) == broken


def test_a_wrapper_of_a_call_that_is_gone_is_broken():
    with pytest.raises(BrokenWrapper, match="no such call"), wrapped({"worker:Worker.gone": print}):
        pass


def test_listing_imports_no_torch():
    code = (
        "import sys; from specparity.harness.cli import main\n"
        "sys.exit(main(['faults', '--list']) or 'torch' in sys.modules)"
    )
    listed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120
    ).stdout
    assert all(f"{name} (" in listed for name in catalogue())
