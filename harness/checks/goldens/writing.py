"""Writing a golden: what the oracle says about a workload, and the syrupy extension that stores it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from syrupy.assertion import SnapshotAssertion
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation
from syrupy.types import SnapshotIndex

from specparity.engine.requests import Request, Tokens
from specparity.engine.scenario import Abort, Evict, Scenario, Submit, Wait
from specparity.engine.settings import Settings
from specparity.harness.checks.goldens import store
from specparity.harness.checks.numbers import first_difference
from specparity.harness.checks.subject import HasOracle, Subject
from specparity.harness.core.checkpoints import models_hash
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.oracle import DraftOracle, accepted_path
from specparity.harness.workloads import Workloads

_WIDEST_MARGIN = 99.0


def _rounded(values: Iterable[float]) -> list[float]:
    return [round(min(float(value), _WIDEST_MARGIN), store.DIGITS) + 0.0 for value in values]


def _steps(drafter: DraftOracle, settings: Settings, tokens: Tokens, adapter: str | None, root: int) -> dict[str, Any]:
    """The accepted drafts of each step, as far as the output shows them, its tree's margin, and the draft KV."""
    roots = tuple(range(root, len(tokens) - 1))
    proposals = dict(zip(roots, drafter.trees(tokens, adapter, roots, settings.shape), strict=True))
    paths, margins = [], []
    while root in proposals:
        paths.append(accepted_path(proposals[root].tree, tokens[root + 1 :]))
        margins.append(proposals[root].margin)
        root += len(paths[-1]) + 1
    kv = drafter.kv(tokens, adapter)
    assert kv is not None
    return {"paths": store.paths_text(paths), "margins": _rounded(margins), "kv": _rounded(store.kv_summary(kv))}


def _answer(subject: HasOracle, target: str, workload: str, request: Request, adapter: str | None) -> dict[str, Any]:
    oracle = subject.oracle(Settings(target=target))
    output = oracle.generate(request, adapter)
    tokens, best = request.prompt + output, oracle.score(request, output, adapter).logprobs
    reading = oracle.read(tokens[:-1], adapter)
    routing_margins = np.minimum.accumulate(reading.routing_margin)[len(request.prompt) - 1 :]
    drafts = {}
    for settings in (replace(one, target=target) for one in store.SPECULATIONS[workload]):
        drafter = subject.draft_oracle(settings)
        assert drafter is not None
        drafts[store.label(settings)] = _steps(drafter, settings, tokens, adapter, len(request.prompt))
    assert reading.kv is not None
    return {
        "request": store.request_digest(request, adapter),
        "adapter": adapter,
        "tokens": list(output),
        "margins": _rounded(np.minimum(best[:, 0] - best[:, 1], routing_margins)),
        "kv": _rounded(store.kv_summary(reading.kv)),
        "drafts": drafts,
    }


def _add_reusable(scenario: Scenario, answers: dict[str, Any]) -> None:
    """Adds how many tokens of each prompt the target's and the drafter's cache hold, at page size 1.

    Only for scenarios that let each batch finish before the next arrives: otherwise it depends on the scheduler.
    """
    if any(isinstance(event, Abort) or (isinstance(event, Wait) and event.steps) for event in scenario.events):
        return
    held: dict[str, list[tuple[str | None, Tokens, int]]] = {"target": [], "draft": [], "state": []}
    batch: list[tuple[str | None, Tokens, int]] = []

    def cached(cache: str, adapter: str | None, prompt: Tokens, shift: int) -> int:
        same = (
            min(first_difference(prompt, tokens) - shift, kept) for own, tokens, kept in held[cache] if own == adapter
        )
        return max([0, *same])

    for event in scenario.events:
        if isinstance(event, Submit):
            answer, prompt = answers[event.request.id], event.request.prompt
            caches = {"target": ("target", 0), "plain draft": ("draft", 0), "shifted draft": ("draft", 1)}
            answer["reusable"] = {
                name: cached(cache, answer["adapter"], prompt, shift) for name, (cache, shift) in caches.items()
            }
            tokens = prompt + tuple(answer["tokens"])
            batch.append((answer["adapter"], tokens, len(tokens) - 1))
        elif isinstance(event, Wait):
            held, batch = {cache: entries + batch for cache, entries in held.items()}, []
        elif isinstance(event, Evict):
            held[event.cache] = [
                (adapter, tokens, min(kept, event.keep)) for adapter, tokens, kept in held[event.cache]
            ]


def oracle_golden(subject: Subject, name: str) -> dict[str, Any]:
    if not (isinstance(subject, HasOracle) and subject.bundled):
        raise Unsupported("the goldens belong to the bundled models")
    workload, target = name.split("-")
    scenario = Workloads(subject.prompts, subject.driver.describe(), subject.decode, "eagle")[workload]
    aborted = {event.request_id for event in scenario.events if isinstance(event, Abort)}
    answers = {
        request.id: _answer(subject, target, workload, request, adapter)
        for request, adapter in scenario.submissions()
        if request.sampling.greedy and request.id not in aborted
    }
    _add_reusable(scenario, answers)
    used = {target, *(settings.drafter for settings in store.SPECULATIONS[workload])}
    used |= {answer["adapter"] for answer in answers.values()}
    header = {"schema": store.SCHEMA, "models": models_hash(*store.RELEASED_MODELS)}
    hashes = {model: models_hash(model) for model in sorted(filter(None, used))}
    return header | {"used_models": hashes, "requests": answers}


class GoldenExtension(SingleFileSnapshotExtension):
    """One JSON file for each golden, named after it, in the installed package."""

    _write_mode = WriteMode.TEXT
    file_extension = "json"

    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        return str(store.SNAPSHOTS)

    @classmethod
    def get_snapshot_name(cls, *, test_location: PyTestLocation, index: SnapshotIndex = 0) -> str:
        return str(index)

    def serialize(self, data: Any, **options: Any) -> str:
        return store.serialize(data)

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        """Ignores `models`, which also covers models that this golden does not use."""
        return store.nearly_equal(*(json.loads(text) | {"models": None} for text in (serialized_data, snapshot_data)))


def stored(snapshot: SnapshotAssertion, name: str) -> SnapshotAssertion:
    if not snapshot.update_snapshots:
        store.load(name)  # says in one line why a golden is unusable
    return snapshot(name=name, extension_class=GoldenExtension)
