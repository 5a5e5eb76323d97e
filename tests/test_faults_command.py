"""`specparity faults`, on a few cases."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from specparity.harness.commands.faults.results import catches
from specparity.harness.commands.faults.search import nearest_first, read_hints
from specparity.harness.core.verdicts import Finding, Phase, Verdict
from specparity.harness.faults.definition import Fault
from specparity.harness.faults.planting import catalogue
from specparity.harness.reports.records import Case

CHAIN = "suites/test_graphs.py::test_replay_equals_eager[batch_size=1]"
TREE = "suites/test_graphs.py::test_replay_equals_eager[topk=4,batch_size=2]"
CONSTRAINED = "suites/test_constraints.py::test_constrained_output_matches_plain[topk=4]"
REFUSING = "--cases=test_drafters_and_adapters_that_do_not_fit"


def score(project, *args):
    result = project.cli("faults", "--workers=0", "--report=out", *args)
    report = json.loads((project.root / "out" / "faults.json").read_text())
    return result, {fault["name"]: fault for fault in report["faults"]}, report["harmless"]


def test_faults_are_caught_one_at_a_time_and_harmless_changes_are_not(project):
    """The second fault's hint leads to the chain, which misses it. The last would be caught if one had stayed."""
    names = ("qo-indptr-stride", "kv-not-moved", "zero-draw-accepts", "other-pages", "other-node-order")
    result, faults, harmless = score(project, *names, f"--cases={CHAIN}", f"--cases={TREE}")
    assert [fault["caught_by"] for fault in faults.values()] == [[TREE], [TREE], []]
    assert faults["kv-not-moved"]["diagnosed_phase"] == faults["kv-not-moved"]["expected_phase"] == "compact"
    assert faults["kv-not-moved"]["token_equality_alone"] is None
    assert [(change["cases"], change["alarms"]) for change in harmless] == [(2, []), (2, [])]
    assert "caught  kv-not-moved (expected in compact, diagnosed in compact)" in result.out
    assert result.status == 1 and "ESCAPED zero-draw-accepts" in result.out and "2 of 3 faults caught" in result.out


def test_faults_that_their_hints_miss_share_a_pass_and_are_scored_alone(project):
    names = ("qo-indptr-stride", "kv-not-moved", "zero-draw-accepts", "unseeded-draws-by-row")
    _, faults, _ = score(project, *names, f"--cases={CHAIN}", f"--cases={TREE}")
    assert [fault["caught_by"] for fault in faults.values()] == [[TREE], [TREE], [], []]


def test_a_fault_that_no_outsider_sees_is_listed_with_its_reason_and_is_no_catch(project):
    outside = ("--observe=outputs", "--dtype=float32", f"--cases={TREE}")
    result, faults, _ = score(project, "qo-indptr-stride", "max-query-len-short", *outside)
    assert result.status == 0 and "1 of 2 faults caught" in result.out
    assert f"unseen  max-query-len-short\n    {faults['max-query-len-short']['inside_only']}" in result.out
    assert score(project, "unseeded-draws-by-row", *outside)[0].status == 1


def test_full_measures_token_equality(project):
    result, faults, _ = score(project, "kv-not-moved", "qo-indptr-stride", "--full", f"--cases={TREE}", REFUSING)
    assert result.status == 0
    assert [(one["caught_by"], one["token_equality_alone"]) for one in faults.values()] == [
        ([TREE], True),
        ([TREE], False),
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [(["kv-not-move"], "kv-not-moved"), (["--cases=nothing"], "--cases"), (["--workers=-1"], "--workers")],
)
def test_bad_input_gets_one_line(project, args, cause):
    result = project.cli("faults", *args)
    assert result.status == 2 and cause in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("case", "caught", "caught_if_it_crashed"),
    [
        (Case("", Verdict.FAILED, finding=Finding(Phase.DRAFT, "wrong")), True, True),
        (Case("", Verdict.ENGINE_ERROR, "the engine crashed in step 2: IndexError"), False, True),
        (Case("", Verdict.ENGINE_ERROR, "the wrapper of worker:accept is broken: TypeError"), False, False),
        (Case("", Verdict.ENGINE_ERROR, "KeyError: 'r0'"), False, False),
        (Case("", Verdict.FAILED, "AssertionError"), False, False),
        (Case("", Verdict.NOT_EXERCISED, "never happened: cache hits"), False, False),
    ],
)
def test_what_counts_as_a_catch(case, caught, caught_if_it_crashed):
    fault = catalogue()["kv-not-moved"]
    assert (catches(fault, case), catches(replace(fault, crashes=True), case)) == (caught, caught_if_it_crashed)


def test_a_stale_hint_leads_to_its_closest_relative():
    assert nearest_first([CONSTRAINED, CHAIN, TREE], TREE.replace("=2", "=9")) == (TREE, CHAIN, CONSTRAINED)


def test_every_fault_has_a_hint_and_every_change_is_in_the_docs():
    assert set(read_hints()) == {name for name, change in catalogue().items() if isinstance(change, Fault)}
    page = (Path(__file__).parents[1] / "docs" / "faults.md").read_text()
    assert [name for name in catalogue() if f"`{name}`" not in page] == []
    assert all((getattr(change, "inside_only", None) or "").rstrip(".") in page for change in catalogue().values())
