"""The pytest plugin. It does nothing until a run collects a suite, so another project's tests are not affected."""

import types
from collections.abc import Generator
from pathlib import Path

import pytest

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import BUNDLED_SUITES
from specparity.harness.core.options import PYTEST_PREFIX, add_flags, options_from
from specparity.harness.plugin import workers
from specparity.harness.plugin.collector import CaseCollector, PytestCollector, outdate_if_refused
from specparity.harness.plugin.hooks import VerdictHooks
from specparity.harness.plugin.outcomes import BadInput, attach
from specparity.harness.plugin.stash import ENVIRONMENT, MARK, OPTIONS

FIXTURES = "specparity.harness.plugin.fixtures"
HOOKS = "specparity-judge"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if config := pluginmanager.get_plugin("pytestconfig"):
        config.add_cleanup(lambda: outdate_if_refused(config))
    add = parser.getgroup("specparity").addoption
    add_flags(add, PYTEST_PREFIX)
    add("--specparity-require", action="append", metavar="SELECTOR", help="cases that may not be unsupported")
    add("--specparity-waivers", type=Path, metavar="FILE", help="known failures")
    add("--specparity-report", type=Path, metavar="DIR", help="write the reports there")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARK}: a suite's test, marked by specparity's `matrix`")
    config.stash[ENVIRONMENT] = {}
    try:
        config.stash[OPTIONS] = options_from(config.option, PYTEST_PREFIX)
        workers.check_distribution(config)
    except InputError as error:
        pytest.exit(f"specparity: {error}", returncode=2)
    asked = any(value is not None for name, value in vars(config.option).items() if name.startswith("specparity_"))
    if asked or workers.planned_ids(config) is not None:
        _wake(config)
    recorded = any(isinstance(plugin, CaseCollector) for plugin in config.pluginmanager.get_plugins())
    if not recorded and not workers.is_worker(config):
        config.pluginmanager.register(PytestCollector(config))


def _wake(config: pytest.Config) -> None:
    """Registers our hooks and fixtures. This is done late, because other plugins also have names such as `settings`."""
    if not config.pluginmanager.has_plugin(HOOKS):
        workers.share_the_machine(config)
        config.pluginmanager.register(VerdictHooks(config), HOOKS)
        config.pluginmanager.import_plugin(FIXTURES)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> None:
    """Wakes the plugin for a module that imports from specparity. pytest shows imports before the tests below."""
    if type(obj) is types.FunctionType:  # isinstance would wake another project's lazy objects.
        marked = any(mark.name == MARK for mark in (*getattr(obj, "pytestmark", ()), *collector.iter_markers()))
        if marked or str(obj.__module__).startswith("specparity.harness."):
            _wake(collector.config)


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module) and collector.path.resolve().is_relative_to(BUNDLED_SUITES):
        _wake(collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    excinfo = getattr(getattr(report, "call", None), "excinfo", None)
    if excinfo and isinstance(excinfo.value, InputError):
        attach(report, BadInput(str(excinfo.value)))
    return report
