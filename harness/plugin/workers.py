"""What concerns xdist's workers: their plan, their share of the machine, and stopping them."""

import gc
import os
import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import pytest

from specparity.engine.errors import insist
from specparity.harness.core import hardware
from specparity.harness.core.hardware import use_one_thread
from specparity.harness.plugin.stash import OPTIONS

PLAN = pytest.StashKey[dict[str, Any]]()
"""The case ids to run and to require, on the config of `specparity run`. A worker gets them under `INPUT`."""
INPUT = "specparity"


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def _plan(config: pytest.Config) -> dict[str, Any]:
    plan: dict[str, Any] = getattr(config, "workerinput", {}).get(INPUT) or config.stash.get(PLAN, {})
    return plan


def planned_ids(config: pytest.Config) -> Sequence[str] | None:
    """The cases to run, in order. None under plain pytest."""
    return _plan(config).get("ids")


def required_ids(config: pytest.Config) -> frozenset[str]:
    return frozenset(_plan(config).get("required", ()))


def stop_when_told(session: pytest.Session) -> None:
    """Lets the main process stop this worker. Left to xdist, it would finish its queue after another has failed."""
    if channel := _plan(session.config).get("stop"):
        channel.setcallback(lambda reason: setattr(session, "shouldstop", reason))


def check_distribution(config: pytest.Config) -> None:
    distributed = getattr(config.option, "tx", None) and not config.option.collectonly
    insist(not (distributed and config.stash[OPTIONS].outside), "an outside engine is judged without workers: drop -n")


def share_the_machine(config: pytest.Config) -> None:
    """One thread and one GPU for each worker. It must run before torch touches CUDA."""
    if not is_worker(config):
        return
    use_one_thread()
    if config.stash[OPTIONS].device == "cuda" and len(gpus := hardware.gpus()) > 1:
        number = re.sub(r"\D", "", os.environ["PYTEST_XDIST_WORKER"])
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(number or 0) % len(gpus)]
    if planned_ids(config):  # Every full collection would walk all of torch's objects again.
        import_module("torch")
        gc.freeze()
