"""Generated scenarios hold: those few that reach the most combinations of a request's history with two features."""

from pathlib import Path

from specparity.harness import matrix

FOLDER = Path(__file__).with_name("explored")


@matrix(scenario=sorted(path.stem for path in FOLDER.glob("*.json")))
def test_explored(replayed, scenario):
    replayed(FOLDER / f"{scenario}.json")
