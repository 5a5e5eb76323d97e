"""What was written against a release keeps working, and what a release stored still opens.

`release/0.1.0` holds files as that release wrote them. They are never edited.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from release import surface
from toy_server import serving

from specparity.harness.checks.goldens import store as goldens
from specparity.harness.core.options import options_from
from specparity.harness.drivers.served.config import load_config
from specparity.harness.prompts import read_prompts
from specparity.harness.reports import store as reports
from specparity.harness.reports.waivers import read_waivers

RELEASED = Path(__file__).parent / "release" / "0.1.0"


def stored(name):
    return json.loads((RELEASED / name).read_text())


def lost(old, new, place=""):
    """What `old` holds and `new` does not. Keys may be added, and so may arguments with defaults at the end."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from lost(value, new[key], f"{place}/{key}") if key in new else [f"{place}/{key} is gone"]
    elif isinstance(old, list) and isinstance(new, list):
        if len(new) < len(old) or not all("=" in str(added) for added in new[len(old) :]):
            yield f"{place} was {old} and is {new}"
        else:
            yield from (loss for one, other in zip(old, new, strict=False) for loss in lost(one, other, place))
    elif old != new:
        yield f"{place} was {old!r} and is {new!r}"


@pytest.mark.parametrize(
    "new", [{}, {"f": ["a"]}, {"f": ["b=1", "a"]}, {"f": ["a", "b=2"]}, {"f": ["a", "b=1", "c"]}, {"f": None}]
)
def test_a_loss_is_seen(new):
    assert list(lost({"f": ["a", "b=1"]}, new))
    assert not list(lost({"f": ["a", "b=1"]}, {"f": ["a", "b=1", "c=2"], "g": []}))


def test_names_flags_faults_and_case_ids_are_all_there(tmp_path):
    for ready in (*RELEASED.glob("sglang*.toml"), *RELEASED.glob("vllm*.toml")):
        shutil.copy(ready, tmp_path)
    assert list(lost(stored("surface.json"), surface.surface(tmp_path))) == []


def test_a_released_configuration_requires_the_same_cases(project):
    """A new case under one of its selectors would need flags that the file does not have."""
    for name in ("sglang.toml", "sglang-cpu.toml", "vllm.toml", "vllm-cpu.toml"):
        required = project.cli("list", "--config", RELEASED / name).out.split()
        assert required and set(required) <= stored("surface.json")["cases"][f"--config {name} all"].keys()


def test_waivers_still_find_their_wording():
    code = "\n".join(surface.texts("**/*.py"))
    assert [claim for claim in (RELEASED / "claims.txt").read_text().splitlines() if claim not in code] == []


def test_the_workflows_keep_their_inputs_and_variables():
    workflows = "".join(path.read_text() for path in (surface.ROOT / ".github").rglob("*.yml"))
    for name in ("TRIGGERS", "ALLOW", "RUNNER", "SESSION", "GPU_RUNNER"):
        assert f"vars.SPECPARITY_{name}" in workflows
    for action, keys in stored("actions.json").items():
        text = (surface.ROOT / ".github" / "actions" / action / "action.yml").read_text()
        assert set(keys) <= set(re.findall(r"^  ([\w-]+):$", text, re.MULTILINE))
    sessions = ["cpu", "gpu", "tests", "lint", "faults", "mutants", "golden", "bench", "engines", "release"]
    assert all(f'"{name}"' in (surface.ROOT / "run").read_text() for name in sessions)


def test_a_users_suite(project):
    (project.root / "suites").mkdir()
    shutil.copy(RELEASED / "suite.py", project.root / "suites" / "test_mine.py")
    assert project.run().status == 0
    assert list(project.verdicts().values()) == ["passed"] * 8


def test_a_report_opens_whole_and_compares_with_a_new_one(project):
    old = stored("report.json")
    assert list(lost(old, json.loads(json.dumps(reports.to_json(reports.load(RELEASED)))))) == []
    selectors = [case["id"] if "[" in case["id"] else case["id"] + "[default]" for case in old["cases"]]
    assert project.cli("run", "-n0", "--report=out", *selectors).status == 0
    result = project.cli("compare", RELEASED, "out")
    assert result.status == 0 and "fixed: suites/test_tree_parity.py" in result.out


def test_a_replay_file(project):
    assert project.cli("replay", RELEASED / "replay.json").status == 0
    result = project.cli("replay", RELEASED / "replay.json", "--fault=kv-not-moved")
    assert result.status == 1 and stored("replay.json")["note"] in result.out


@pytest.mark.parametrize(("drafts", "status"), [(4, 0), (0, 1)])
def test_a_recording(project, drafts, status):
    with serving(drafts=drafts) as server:
        flags = "--engine=llamacpp", f"--candidate={server.url}", f"--recording={RELEASED / 'recording.json'}"
        assert project.cli("run", *flags, "test_regression.py").status == status


def test_a_configuration_with_its_waivers_and_prompts():
    config = load_config(options_from(type("Flags", (), {"config": RELEASED / "servers.toml"})))
    assert (config.in_turn, config.start_timeout, config.new_tokens, config.prompt_count) == (True, 60, 12, 2)
    assert config.candidate.command.render(config.settings)[-2:] == ("--draft-max", "4")
    assert (config.baseline.connection.key_variable, config.options.precision) == ("BASELINE_KEY", "float16")
    (waiver,) = read_waivers(config.waivers)
    assert waiver.claim == "the accepted drafts are not the oracle's"
    assert len(read_prompts(config.options.prompts)) == 4


def test_tokens_give_the_released_acceptance(project):
    flags = "--model=dense", "--draft=eagle", f"--tokens={RELEASED / 'tokens.jsonl'}", "--report=out"
    assert project.cli("acceptance", *flags).status == 0
    old, new = stored("acceptance.json"), json.loads((project.root / "out" / "acceptance.json").read_text())
    of_the_source = ("prompts", "tokens", "generated_by", "chat_template_applied")
    assert new.keys() >= old.keys()
    assert list(lost({key: old[key] for key in old if key not in of_the_source}, new)) == []


def test_a_fault_score_keeps_its_keys(project):
    case = "--cases=test_tree_matches_chain[workload=short,topk=4]"
    assert project.cli("faults", "kv-not-moved", "other-pages", case, "-n0", "--report=out").status == 0
    assert list(lost(stored("faults.json"), json.loads((project.root / "out" / "faults.json").read_text()))) == []


def test_a_golden(tmp_path, monkeypatch):
    shutil.copy(RELEASED / "golden.json", tmp_path / "mixed-dense.json")
    today = goldens.load("mixed-dense")
    monkeypatch.setattr(goldens, "SNAPSHOTS", tmp_path)
    assert goldens.nearly_equal(goldens.load("mixed-dense")["requests"], today["requests"])
