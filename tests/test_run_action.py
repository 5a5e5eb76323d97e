"""The shell steps of the published action, run here as a runner would."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

STEPS = yaml.safe_load((Path(__file__).parents[1] / ".github/actions/run/action.yml").read_text())["runs"]["steps"]


@pytest.mark.parametrize(
    ("report", "jobs", "name"),
    [
        ("specparity-report", "1", "specparity-report"),
        ("specparity-report", "3", "specparity-report-test-2"),
        ("report", "", "report"),
        ("reports/1/", "3", "reports-1"),
        ('a\\b"c:d<e>f|g*h?i\nj', "1", "a-b-c-d-e-f-g-h-i-j"),
    ],
)
def test_the_artifact_gets_a_name_that_can_be_uploaded(tmp_path, report, jobs, name):
    assert STEPS[-1]["with"]["name"] == "${{ steps.artifact.outputs.name }}"
    (step,) = (step for step in STEPS if step.get("id") == "artifact")
    variables = {"REPORT": report, "JOBS": jobs, "INDEX": "2", "GITHUB_JOB": "test", "GITHUB_OUTPUT": "outputs"}
    subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=tmp_path, env=os.environ | variables, check=True)
    assert (tmp_path / "outputs").read_text() == f"name={name}\n"
