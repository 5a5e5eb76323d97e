"""A checkpoint that cannot be used gets one line on the command line. The suites hold the engine's other refusals."""

import shutil

import pytest

from specparity.harness import cli
from specparity.harness.core.checkpoints import MODELS


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        ("model.safetensors", "is damaged"),
        ("config.json", "config.json"),
        ("tokenizer.json", "tokenizer"),
        (None, "unknown checkpoint"),
    ],
)
def test_the_command_line_says_it_in_one_line(tmp_path, capsys, damaged, cause):
    folder = tmp_path / "model"
    if damaged:
        file = shutil.copytree(MODELS / "dense", folder) / damaged
        file.write_bytes(file.read_bytes()[:200])
    assert cli.main(["run", "--model", str(folder)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and str(folder) in line
