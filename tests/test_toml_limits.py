"""Huge numbers and keys in any TOML file end in one short line."""

import pytest

HUGE = {
    "digits": "timeout = " + "9" * 5000,
    "beyond a float": "timeout = " + "9" * 400,
    "hex": "schema = 0x" + "f" * 5000,
    "key": "k" * 100_000 + " = 1",
    "key twice": f"[{'k' * 100_000}]\n" * 2,
    "dotted key": "a." * 2000 + "a = 1",
    "inline dotted key": "x = {" + "a." * 2000 + "a = 1}",
    "nested": "schema = " + "[" * 200 + "]" * 200,
    "NUL": 'prompts = "a\\u0000"',
}


@pytest.mark.parametrize("flag", ["--config", "--waivers", "--groups"])
@pytest.mark.parametrize("name", HUGE)
def test_it_is_refused_by_name(project, flag, name):
    project.suite("a", "def test_x(): pass")
    (project.root / "huge.toml").write_text(HUGE[name])
    result = project.run(f"{flag}=huge.toml", "test_x")
    (line,) = result.err.splitlines()
    assert result.status == 2 and "huge.toml" in line and len(line) < 1200
    assert any(cause in line for cause in ("digits", "64 bits", "longer than", "not valid", "parts", "nested", "NUL"))
