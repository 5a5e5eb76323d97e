"""A golden that is missing, stale or different fails the cases that rest on it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from specparity.harness import GOLDENS, assert_matches_golden
from specparity.harness.checks.goldens import store
from specparity.harness.checks.goldens.writing import GoldenExtension, oracle_golden
from specparity.harness.core import checkpoints
from specparity.harness.core.options import Options
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.reports.provenance import provenance
from specparity.harness.workloads import Workloads

DRAFTS = "eagle 3 steps, topk 4, 8 nodes"


@pytest.fixture(scope="module")
def run():
    subject = reference_subject(Options())
    workloads = Workloads(subject.prompts, subject.driver.describe(), subject.decode, "eagle")
    return CaseRunner(subject).judged(replace(subject.settings, topk=4), workloads["fork"])


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SNAPSHOTS", shutil.copytree(store.SNAPSHOTS, tmp_path / "snapshots"))
    return store.SNAPSHOTS / "fork-dense.json"


def bump(values, index=0):
    values[index] += 1


EDITS = {
    "output is not the golden's": lambda golden: bump(golden["tokens"], 5),
    "target cache's KV": lambda golden: bump(golden["kv"]),
    "draft cache's KV": lambda golden: bump(golden["drafts"][DRAFTS]["kv"]),
    "accepted path": lambda golden: golden["drafts"][DRAFTS].update(paths="1 2 3"),
    "cache hit": lambda golden: golden["reusable"].update({"shifted draft": 5}),
    "another request": lambda golden: golden.update(request="0"),
}


def test_the_untouched_golden_matches(run, file):
    assert_matches_golden(run, "fork")
    assert run.ledger.evidence["tokens held to a golden"] >= 60


@pytest.mark.parametrize("claim", EDITS)
def test_each_part_of_a_golden_is_compared(run, file, claim):
    golden = json.loads(file.read_text())
    EDITS[claim](golden["requests"]["fork0"])
    file.write_text(json.dumps(golden))
    with pytest.raises(AssertionError, match=claim):
        assert_matches_golden(run, "fork")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is missing"),
        ("{", "cannot be read"),
        ('{"schema": 2}', "schema 1"),
        ('{"schema": 1, "models": ""}', "other models"),
        ('{"schema": 1, "used_models": {}}', "other models"),
        ('{"schema": 1, "used_models": {"dense": ""}}', "other models: dense changed"),
    ],
)
def test_an_unusable_golden_fails_in_one_line(run, file, content, cause):
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(AssertionError, match=f"fork-dense.json.*{cause}") as caught:
        assert_matches_golden(run, "fork")
    assert "\n" not in str(caught.value)


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A copy of the bundled models, from which hashes are taken."""
    monkeypatch.setattr(checkpoints, "MODELS", shutil.copytree(checkpoints.MODELS, tmp_path / "models"))
    checkpoints.models_hash.cache_clear()
    yield checkpoints.MODELS
    checkpoints.models_hash.cache_clear()


def test_a_new_model_invalidates_no_golden(models, file):
    shutil.copytree(models / "dense", models / "later")
    shutil.copy(Path(__file__).parent / "release/0.1.0/golden.json", file.with_name("released.json"))
    for name in (*GOLDENS, "released"):
        assert store.load(name)["models"] != provenance(Options())["models_hash"]


@pytest.mark.parametrize(
    ("model", "stale"), [("moe", {"mixed-moe"}), ("mtp", set()), ("lora_b", {"swap-dense"}), ("eagle", {"swap-dense"})]
)
def test_a_changed_model_invalidates_the_goldens_that_used_it(models, model, stale):
    (models / model / "more.json").write_text("{}")
    for name in {"mixed-moe", "swap-dense", "mixed-window"} - stale:
        store.load(name)
    for name in stale:
        with pytest.raises(AssertionError, match=f"other models: {model} changed"):
            store.load(name)


def test_a_golden_is_not_rewritten_for_a_model_that_it_did_not_use(models, file):
    (models / "mtp" / "more.json").write_text("{}")
    fresh = store.serialize(oracle_golden(reference_subject(Options()), "fork-dense"))
    assert GoldenExtension().matches(serialized_data=fresh, snapshot_data=file.read_text())


def test_only_the_last_digit_may_differ():
    assert store.nearly_equal({"kv": [0.5]}, {"kv": [0.501]})
    assert not store.nearly_equal({"kv": [0.5]}, {"kv": [0.502]})
    assert not store.nearly_equal({"tokens": [5]}, {"tokens": [6]})
