"""Traces that `python -m rigs.traces` recorded from live engines, as they are and spoiled, and the probes' files."""

import ast
import base64
import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from rigs.traces import NAMES, SCENARIO, SCHEMA
from specparity.engine.requests import Sampling
from specparity.harness import Evidence, Output, Settings
from specparity.harness.checks.judge import judge
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.clients import trace_file
from specparity.harness.clients.registry import find_client
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Observation, Run
from specparity.harness.core.validation import validated
from specparity.harness.core.verdicts import Failure, NotExercised, Unsupported
from specparity.harness.drivers.served.driver import with_probed
from specparity.harness.drivers.served.probing import fitted, gap, with_probe
from specparity.harness.judging.by_oracle import reference_subject

FOLDER = Path(__file__).with_name("traces")
RECORDED = sorted(path.name.removesuffix(".jsonl.gz") for path in FOLDER.iterdir())
GRAPH = {"kind": "verify", "size": 4, "lora": False}
HEADER = {"kind": "specparity trace", "schema": 1}
ENDED = {"event": "released", "request": "r", "reason": "finished"}


@cache
def subject():
    return reference_subject(Options(observe="probe"))


def taken(folder, records, ids=()):
    (folder / "trace-1.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return trace_file.TraceReader().read(trace_file.TraceFiles(folder).take(ids))


@pytest.fixture
def judged(tmp_path):
    def run(name, spoil=lambda records: None):
        head, *records = map(json.loads, gzip.decompress((FOLDER / f"{name}.jsonl.gz").read_bytes()).splitlines())
        assert head["schema"] == SCHEMA
        spoil(records)
        outputs = {id: validated(Output, output) for id, output in head["outputs"].items()}
        played = Run(replace(validated(Settings, head["settings"]), backend="torch"), SCENARIO, outputs)
        return judge(subject(), with_probed(played, fitted(taken(tmp_path, records, NAMES), played, NAMES)))

    return run


def first(records, event):
    return next(record for record in records if record.get("event") == event)


def add_to(stored, amount, where=...):
    values = np.frombuffer(base64.b64decode(stored["data"]), stored["dtype"]).reshape(stored["shape"]).copy()
    values[where] += amount
    stored["data"] = base64.b64encode(values.tobytes()).decode()


def a_rejected_draft_changes(records):
    step = next(one for one in records if one.get("event") == "decoded" and len(one["tokens"]) - 1 not in one["path"])
    step["tokens"][-1] = next(token for token in range(3, 99) if token not in step["tokens"] + step["committed"])


def a_row_is_not_finite(records):
    first(records, "decoded")["finite"]["draft_extend"][0] = False


def a_logit_moves(records):
    add_to(first(records, "decoded")["logits"], -2, (0, 5))


def a_draft_key_moves(records):
    add_to(first(records, "released")["kv"]["draft"], 3, (0, 0, 1))


def a_target_value_moves(records):
    add_to(first(records, "released")["kv"]["target"], 3, (-1, 1, 2))


def with_graphs(records, early=False, **batch):
    """For a trace from a CPU: adds a graph, and one replay of it in the first decoding step."""
    replay = {"event": "replayed", "graph": GRAPH, "batch": {"size": 3, "lora": False} | batch}
    before_sealing = [replay | {"step": 0, "batch": None}] * early
    records[1:1] = [{"event": "captured", "graph": GRAPH}, *before_sealing, {"event": "sealed"}]
    records.append(replay | {"step": first(records, "decoded")["step"]})


def test_each_supported_release_has_a_trace():
    releases = {name.rpartition("-")[0] for name in RECORDED}
    assert releases == {"sglang-0.5.23", "sglang-1.0.1", "vllm-0.35.0", "vllm-0.36.0"}


@pytest.mark.parametrize("name", RECORDED)
def test_a_live_engines_trace_is_the_oracles(judged, name):
    run = judged(name)
    graphs = {Observation.GRAPHS} if name.endswith("cuda") else set()
    assert run.played.observed == {Observation.TREES, Observation.KV, *graphs}
    assert bool(run.evidence[Evidence.PADDED_STEPS] or run.evidence[Evidence.GRAPHED_STEPS]) == bool(graphs)
    assert run.evidence[Evidence.KV_POSITIONS] >= 50 and run.evidence[Evidence.FIRM_STEPS] >= 3


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (a_rejected_draft_changes, "the draft tree is not the oracle's"),
        (a_row_is_not_finite, "draft-extend: "),
        (a_logit_moves, "verify: a verified node's logits are not the oracle's"),
        (a_draft_key_moves, "the draft cache's KV is not the oracle's"),
        (a_target_value_moves, "the target cache's KV is not the oracle's"),
    ],
)
def test_a_spoiled_trace_fails(judged, name, spoil, words):
    with pytest.raises(Failure, match=words):
        judged(name, spoil)


def test_a_trace_that_stops_early_says_so(judged):
    def drop_the_last_step(records):
        records.remove([one for one in records if one.get("event") == "decoded" and one["request"] == "r2"][-1])

    whole, cut = (judged("vllm-0.35.0-cpu", spoil).played for spoil in (len, drop_the_last_step))
    assert (gap(whole.probed, whole), gap(cut.probed, cut)) == ("", "the trace lacks the last steps of a request")


def test_kv_of_another_shape_is_not_judged(judged):
    with pytest.raises(NotExercised, match="layers, heads and head size"):
        judged(RECORDED[0], lambda records: first(records, "released")["kv"]["draft"].update(shape=[1, 2, -1, 4, 32]))


def test_graphs_of_other_kinds_and_other_keys_are_ignored(tmp_path):
    graphs = (GRAPH | {"tokens": 16}, GRAPH | {"kind": "prefill"})
    assert len(taken(tmp_path, [{"event": "captured", "graph": graph} for graph in graphs]).events) == 1


def test_padding_is_observed(judged):
    assert judged(RECORDED[0], with_graphs).evidence[Evidence.PADDED_VERIFY] == 1


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"size": 5}, "a graph that does not fit it"),
        ({"lora": True}, "under the other LoRA key"),
        ({"early": True}, "before capture was sealed"),
    ],
)
def test_a_wrong_replay_fails(judged, wrong, words):
    with pytest.raises(Failure, match=words):
        judged(RECORDED[0], lambda records: with_graphs(records, **wrong))


@pytest.mark.parametrize(("left_out", "part"), [("kv", Observation.KV), ("logits", None), ("finite", None)])
def test_a_trace_may_leave_parts_out(judged, left_out, part):
    run = judged(RECORDED[0], lambda records: [record.pop(left_out, None) for record in records])
    assert run.played.observed == {Observation.TREES, Observation.KV} - {part}


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([HEADER | {"schema": 2}], "has schema 2"),
        ([HEADER, {"event": "problem", "reason": "no such hook"}], "no such hook"),
        ([HEADER, {"event": "decoded", "request": "r"}, ENDED], "is damaged: KeyError"),
        ([HEADER, ENDED | {"kv": {"draft": [1.0]}}], "kv must be"),
        ([HEADER, ENDED | {"kv": {"other": []}}], "under target or draft"),
        ([HEADER, {"event": "prefilled", "start": 0, "end": 1, "logits": [[0.0]]}, ENDED], "must be one row"),
        ([HEADER, "text"], "cannot be read"),
        ([HEADER, {"event": "of a later release"}], "no whole line that releases a request"),
    ],
)
def test_a_trace_that_cannot_be_used_says_why(tmp_path, monkeypatch, records, reason):
    monkeypatch.setattr(trace_file, "PATIENCE", 0)
    with pytest.raises(Unsupported, match=reason):
        taken(tmp_path, records, ["r"])


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_probe_imports_nothing_of_ours(engine):
    nodes = list(ast.walk(ast.parse(find_client(engine).probe[1].read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= {"torch", "numpy"}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_probe_that_does_not_fit_says_so_and_lets_the_server_start(tmp_path, engine):
    group, _ = probe = find_client(engine).probe
    (tmp_path / f"{engine}.py").write_text('__version__ = "9.0"')
    load = f"from importlib.metadata import entry_points; (one,) = entry_points(group={group!r}); one.load()()"
    env = os.environ | with_probe({"PYTHONPATH": str(tmp_path)}, probe, tmp_path)
    subprocess.run([sys.executable, "-P", "-c", load], env=env, check=True)
    with pytest.raises(Unsupported, match=f"No module named '{engine}"):
        trace_file.TraceFiles(tmp_path).take(["r"])


def test_drafts_that_follow_sampling_are_judged_for_greedy_requests_alone(judged, monkeypatch):
    info = replace(subject().driver.describe(), drafts_follow_sampling=True)
    monkeypatch.setattr(JudgedRun, "info", property(lambda _: info, lambda *_: None), raising=False)
    with pytest.raises(Failure, match="the draft tree is not the oracle's"):
        judged(RECORDED[0], a_rejected_draft_changes)
    sampled = (replace(one, sampling=Sampling(1.0)) for one in SCENARIO.requests)
    monkeypatch.setitem(globals(), "SCENARIO", SCENARIO.in_turn(*sampled))
    assert not judged(RECORDED[0], a_rejected_draft_changes).evidence[Evidence.FIRM_STEPS]
