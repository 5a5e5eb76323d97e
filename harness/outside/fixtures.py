"""Fixtures of the cases that exist only where an outside engine, or a recording of one, gives them something to say."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from specparity.harness.adapters.registry import find_client
from specparity.harness.options import Options
from specparity.harness.outside.config import load_config
from specparity.harness.stash import OPTIONS
from specparity.harness.verdicts import Ledger, Unsupported

if TYPE_CHECKING:
    from specparity.harness.examiner import Examiner
    from specparity.harness.outside.regression import Recorded
    from specparity.harness.outside.whole_run import WholeRun


def _option_names(options: Options) -> tuple[str, ...]:
    return find_client(load_config(options).engine).option_names if options.outside else ()


def _fixtures(item: pytest.Item) -> set[str]:
    """A project may have fixtures of the same names. Ours are known by the fixture that they build on."""
    names = set(getattr(item, "fixturenames", ()))
    bases = {"recording": "scored_outputs"}
    return {name for name in names if bases.get(name, "specparity_examiner") in names}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "engine_option" in metafunc.fixturenames and (names := _option_names(metafunc.config.stash[OPTIONS])):
        metafunc.parametrize("engine_option", names, ids=[f"option={name}" for name in names], indirect=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    options = config.stash[OPTIONS]
    if not items:
        return
    paired = options.outside and not load_config(options).bundled
    present = {
        "engine_option": _option_names(options),
        "scored_outputs": paired,
        "whole_run": paired,
        "recording": options.outside and load_config(options).options.recording,
    }
    absent = {name for name, there in present.items() if not there}
    items[:] = [item for item in items if not absent & _fixtures(item)]


@pytest.fixture
def engine_option(request: pytest.FixtureRequest, specparity_examiner: Examiner) -> tuple[str, str]:
    """One of the engine's own generation options, as its name and a JSON value. Each gets a case."""
    info = specparity_examiner.subject.adapter.describe()
    if request.param not in info.options:
        raise Unsupported(f"{info.name} {info.version} does not offer {request.param} for this model")
    return request.param, info.options[request.param]


@pytest.fixture
def scored_outputs(specparity_examiner: Examiner, ledger: Ledger) -> Recorded:
    """Outputs that the reference has scored: the recording's, or else the baseline's in the controls."""
    from specparity.harness.outside.regression import Recorded
    from specparity.harness.outside.subject import OutsideSubject

    assert isinstance(specparity_examiner.subject, OutsideSubject)
    return Recorded(specparity_examiner.subject, ledger)


@pytest.fixture
def recording(scored_outputs: Recorded) -> Recorded:
    """The same, for a case that exists only with `--recording`."""
    return scored_outputs


@pytest.fixture
def whole_run(specparity_examiner: Examiner, ledger: Ledger) -> WholeRun:
    """The greedy tokens of all the case's runs together."""
    from specparity.harness.outside.whole_run import WholeRun

    return WholeRun(specparity_examiner.subject, ledger)
