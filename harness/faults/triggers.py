"""The conditions that keep a fault to its bug's own trigger."""

from __future__ import annotations

from typing import TYPE_CHECKING

from specparity.harness.faults.definition import Wrappers, inside

if TYPE_CHECKING:
    from specparity.engine.settings import Settings
    from specparity.engine.worker import Worker


def settings_of(worker: Worker) -> Settings:
    return worker.seats.caches.settings


def reads_hidden_states(worker: Worker) -> bool:
    """EAGLE, EAGLE-3 and MTP."""
    return bool(worker.drafter and worker.drafter.shifted)


def under_overlap(wrappers: Wrappers) -> Wrappers:
    return {"engine:Engine.step": inside(wrappers, lambda engine: engine.settings.overlap)}


def captured_in(kind: str, wrappers: Wrappers) -> Wrappers:
    """The wrappers' work is recorded into that kind of graph, and eager passes never meet it."""
    return {"graphs.runner:GraphRunner.capture": inside(wrappers, lambda _, key, *rest: key.kind == kind)}


def overlapped_ngram(worker: Worker, *rest: object) -> bool:
    return settings_of(worker).overlap and settings_of(worker).drafter == "ngram"
