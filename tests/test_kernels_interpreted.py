"""The Triton kernels on the CPU. This checks their indexing and masks, and says nothing of bits on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_match_their_twins_in_the_interpreter():
    pytest.importorskip("triton")
    # Triton reads the variable when it is imported, so it takes a process of its own.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    cases = Path(__file__).with_name("test_kernels.py")
    # float16 takes the wide tiles, which are the quicker to interpret.
    selection = "twin and (float16 or delta)"
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-m", "gpu", "-k", selection, cases]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
