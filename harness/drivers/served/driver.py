"""Plays a scenario on a server: verifies its settings, sends the requests, and reads its counters as evidence."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from itertools import groupby

from specparity.engine.errors import insist
from specparity.engine.requests import Output
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, Submit, Upkeep, Wait
from specparity.engine.settings import OWN_DRAFTER, Settings
from specparity.engine.trace import Captured, Dispatched, Trace
from specparity.harness.clients.calls import Call, Refused, fresh_cache
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.client import Client, Passes
from specparity.harness.clients.threads import gated, results, started
from specparity.harness.core.checkpoints import SERVED_ADAPTERS, SERVED_TARGET
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.features import EngineInfo, Feature, check_offered, features_needed
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import EngineError, NotExercised, Unsupported
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.drivers.served.probing import fitted, gap, within_vocabulary

BURST, GATE_SECONDS = 16, 2.0
"""This many requests in a row reach the server together, unless they have to wait longer than that for it."""
_SET_BY_FLAGS = {Feature.TREES: "topk", Feature.GRAPHS: "graphs", Feature.LORA: "max_loras"}
_KNOWN_ONCE_UP = (
    "name",
    "version",
    "device",
    "logprobs_after_penalties",
    "logprobs_after_temperature",
    "penalty_conventions",
    "drafts_follow_sampling",
    "top_p_before_top_k",
    "clips_last_step",
    "drafts_in_first_pass",
    "head_conventions",
)
_LEFT_TO_THE_ENGINE = ("max_total_tokens", "num_draft_tokens")
"""Settings that the server may choose when a case gives them no value."""
_NEVER_ASSUMED = (
    *("target", "chunk_size", "commit_policy", "warmup", "max_model_len", "max_num_batched_tokens"),
    *("max_total_tokens", "tp", "pp", "dp", "draft_config", "rank_noise"),
)
"""A case that changes one of these is `unsupported`, unless a flag sets it or the server reports it."""
_COUNTERS = {"graphed": Evidence.GRAPHED_STEPS, "padded": Evidence.PADDED_STEPS, "preempted": Evidence.PREEMPTIONS}


class ServedDriver:
    """The driver for servers. `info` is what cases may count on. `plain`, if given, plays runs without a drafter."""

    def __init__(
        self, pool: ServerPool, info: EngineInfo, plain: Callable[[Settings, Scenario], Run] | None = None
    ) -> None:
        self.pool, self._config, self._info, self._plain = pool, pool.config, info, plain
        self._case = ""
        self._kept: defaultdict[tuple[str, Settings, Scenario], list[Run | EngineError]] = defaultdict(list)
        self._asked: Counter[tuple[Settings, Scenario]] = Counter()

    def describe(self) -> EngineInfo:
        return self._info

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        if self._config.bundled:
            settings = _for_bundled_models(settings, scenario)
        if self._plain and settings.drafter is None:
            return self._plain(settings, scenario)
        try:
            return (self._play_once if self.pool.may_defer else self._play)(settings, scenario)
        except Refused:
            if self._plain:  # It is no fault of speculation if the same requests are refused without it.
                self._plain(settings.as_plain(), scenario)
            raise

    def begin_case(self, case_id: str) -> None:
        self._case = case_id
        self._asked.clear()

    def forget_runs(self) -> None:
        """For a caller that knows that no case will start over."""
        self._kept.clear()

    def next_turn(self) -> None:
        self.pool.next_turn()

    def close(self) -> None:
        self.pool.close()

    def _play_once(self, settings: Settings, scenario: Scenario) -> Run:
        """Plays a run, or returns its earlier result to a deferred case that starts over, whose server may be gone."""
        kept, number = self._kept[self._case, settings, scenario], self._asked[settings, scenario]
        if number == len(kept):
            try:
                kept.append(self._play(settings, scenario))
            except EngineError as error:
                kept.append(error)
        self._asked[settings, scenario] += 1
        if isinstance(result := kept[number], EngineError):
            raise result
        return result

    def _play(self, settings: Settings, scenario: Scenario) -> Run:
        config, checked = self._config, self.pool.candidate(settings)
        if config.bundled:
            learned = {name: getattr(checked.info, name) for name in _KNOWN_ONCE_UP}
            self._info = replace(self._info, hints={**checked.info.hints, **self._info.hints}, **learned)
        fixed = (
            config.by_oracle and "drafter" not in config.axes and checked.stated().get("drafter", not config.bundled)
        )
        if settings.drafter is None and fixed:  # No flag turns its drafter off, so it goes a token at a time.
            drafting = replace(settings, drafter=config.settings.drafter)
            checked.run(lambda: took_effect(checked.client, drafting, config.settings, config.axes))
            return play(self.pool.baseline(), settings, scenario)
        effective = checked.run(lambda: took_effect(checked.client, settings, config.settings, config.axes))
        if config.bundled:
            check_offered(checked.info, set(features_needed(settings, scenario)) - {Feature.GRAPHS})
        before = checked.passes()
        if settings.graphs and not (before or "graphs" in (*config.axes, *checked.stated(), *checked.info.features)):
            raise Unsupported(f"{checked.info.name} shows no sign of having graphs")
        names = {fresh_cache(): request.id for request in scenario.requests} if config.probe else {}
        run = play(checked, settings, scenario, names)
        run = replace(run, settings=effective, asked=settings, acceptance_settings=checked.acceptance_settings())
        run = replace(run, counters=counters(run, before, checked.passes()))
        return _with_trace(checked, run, names, self._info.vocab_size or 0) if config.probe else run


def _with_trace(checked: CheckedClient, run: Run, names: Mapping[str, str], vocab_size: int) -> Run:
    answered = [sent for sent, id in names.items() if run.outputs[id].finish_reason != "abort"]
    try:
        trace = within_vocabulary(fitted(checked.trace(answered), run, names), vocab_size)
    except Unsupported as reason:
        return replace(run, unprobed=str(reason))
    return replace(with_probed(run, trace), unprobed=gap(trace, run))


def with_probed(run: Run, trace: Trace) -> Run:
    """Where a probe saw graphs, its counts of replays replace the server's own."""
    found = dict(run.counters)
    if any(trace.of(Captured)):
        steps = [
            (one.key, one.batch) for one in trace.of(Dispatched) if one.step and one.batch.kind in ("decode", "verify")
        ]
        found[Evidence.GRAPHED_STEPS] = sum(key is not None for key, _ in steps)
        found[Evidence.PADDED_STEPS] = sum(key is not None and key.size > batch.size for key, batch in steps)
    return replace(run, probed=trace, counters=found)


def before_any_start(pool: ServerPool, models: EngineInfo) -> EngineInfo:
    """What a server of the bundled models will offer, from its client's `features` and the flags that can be set."""
    config = pool.config
    insist(pool.kind.features, f"the client for {config.engine} lists no `features`, which bundled = true needs")
    fixed = {feature: axis for feature, axis in _SET_BY_FLAGS.items() if axis not in config.axes}
    fixed = fixed if config.candidate.command else {}
    return replace(
        models,
        features=pool.kind.features | (_SET_BY_FLAGS.keys() - fixed.keys()) | {Feature.ORACLE},
        hints={feature: f"flags for {axis} in the configuration" for feature, axis in fixed.items()},
        adapters=SERVED_ADAPTERS,
    )


def _for_bundled_models(settings: Settings, scenario: Scenario) -> Settings:
    if settings.target != SERVED_TARGET:
        raise Unsupported(f"other engines are given only the {SERVED_TARGET} target")
    if settings.max_loras is None and any(isinstance(event, LoadAdapter) for event in scenario.events):
        return replace(settings, max_loras=len(SERVED_ADAPTERS))
    return settings


def play(checked: CheckedClient, settings: Settings, scenario: Scenario, names: Mapping[str, str] | None = None) -> Run:
    """Sends a scenario's requests. An abort after n steps happens after n tokens."""
    _refuse_what_is_missing(checked, scenario)
    cache = fresh_cache() if settings.prefix_cache else None
    sent_as = {id: sent for sent, id in (names or {}).items()}
    calls = {
        request.id: Call(request, adapter, cache, sent_as.get(request.id))
        for request, adapter in scenario.submissions()
    }
    patience, gates = _steps_until_abort(scenario), _gates(scenario) if checked.client.concurrent else {}
    running: dict[str, Future[Output]] = {}
    at_once, began = 1, time.perf_counter()
    for event in scenario.events:
        match event:
            case Submit(request):
                call, after = calls[request.id], patience.get(request.id, request.max_new_tokens)
                work = (
                    partial(checked.abandon, call, after)
                    if after < request.max_new_tokens
                    else partial(checked.generate, call)
                )
                at_once = max(at_once, 1 + sum(not future.done() for future in running.values()))
                running[request.id] = started(partial(gated, work, gates[request.id]) if request.id in gates else work)
                if not checked.client.concurrent:
                    running[request.id].result()
            case Wait(None):
                results(running.values())
            case Wait(seconds=seconds) if seconds:
                wait(running.values(), seconds)
            case Abort(request_id):
                wait([running[request_id]])
            case Upkeep(kind) if checked.role == "candidate":
                if kind != "pause":
                    results(running.values())
                checked.upkeep(kind)
    outputs = dict(zip(running, results(running.values()), strict=True))
    return Run(settings, scenario, outputs, most_at_once=at_once, seconds=time.perf_counter() - began)


def _gates(scenario: Scenario) -> dict[str, threading.Barrier]:
    """Sending takes so long that a fast server would end a burst's first requests before its last have come."""
    gates: dict[str, threading.Barrier] = {}
    for _, events in groupby(scenario.events, type):
        if len(ids := [event.request.id for event in events if isinstance(event, Submit)]) >= BURST:
            gates |= dict.fromkeys(ids, threading.Barrier(len(ids), timeout=GATE_SECONDS))
    return gates


def _steps_until_abort(scenario: Scenario) -> dict[str, int]:
    age: dict[str, int] = {}
    patience: dict[str, int] = {}
    for event in scenario.events:
        match event:
            case Submit(request):
                age[request.id] = 0
            case Wait(steps):
                age = {} if steps is None else {name: waited + steps for name, waited in age.items()}
            case Abort(request_id) if request_id in age:
                patience[request_id] = max(age.pop(request_id), 1)
    return patience


def _refuse_what_is_missing(checked: CheckedClient, scenario: Scenario) -> None:
    info = checked.info
    for event in scenario.events:
        if isinstance(event, Evict):
            raise Unsupported(f"{info.name} cannot be told to evict from one cache")
        if isinstance(event, Upkeep) and checked.role == "candidate" and event.kind not in info.upkeep:
            raise Unsupported(f"{info.name} offers no {event.kind} as it was started")
        if isinstance(event, LoadAdapter) and event.source not in info.adapters:
            raise Unsupported(f"the {checked.role} has no adapter {event.source!r}")
        if isinstance(event, Submit) and info.context is not None:
            size = len(event.request.prompt) + event.request.max_new_tokens
            if size >= info.context:
                raise Unsupported(f"a request of {size} tokens needs more than the context of {info.context}")


def same_drafter(stated: str | None, kind: str | None) -> bool:
    """Whether a server's drafter is of this kind. A target that drafts for itself is a draft model."""
    return stated == kind or (stated, kind) == (OWN_DRAFTER, "draft_model")


def took_effect(client: Client, asked: Settings, usual: Settings, axes: frozenset[str]) -> Settings:
    """The server's settings, checked against those asked for. Its command sets `axes`, and the rest are `usual`."""
    at_issue = [*_NEVER_ASSUMED, "drafter"] if asked.drafter == OWN_DRAFTER else [*_NEVER_ASSUMED]
    for name in (name for name in at_issue if name not in axes and name not in client.stated()):
        if getattr(asked, name) not in (getattr(usual, name), getattr(Settings, name)):
            raise Unsupported(f"the case needs a server that is started with flags for {name}")
    for name, stated in client.stated().items():
        wanted = getattr(asked, name)
        if wanted == stated or (None in (wanted, stated) and name in _LEFT_TO_THE_ENGINE):
            continue
        if name in axes:
            raise NotExercised(f"the server was started with {name}={wanted}, and runs with {name}={stated}")
        # Requests keep out of one another's caches by their keys, which needs no flag.
        if wanted not in (getattr(usual, name), getattr(Settings, name)) and name != "prefix_cache":
            raise Unsupported(f"the server runs with {name}={stated}, and no flag sets it to {wanted}")
    found = client.effective(asked)
    return replace(found, prefix_cache=asked.prefix_cache and found.prefix_cache)


def _steps(output: Output, speculating: bool) -> int:
    if not speculating:
        return max(len(output.tokens) - 1, 0)
    bins = output.acceptance and output.acceptance.steps_by_count
    return bins.total() if bins else 0


def counters(run: Run, before: Passes | None, after: Passes | None) -> dict[str, int]:
    """The evidence in the server's counters before and after a run. A kind that it does not count has no entry."""
    found: dict[str, int] = {}
    if before and after:
        steps = sum(_steps(output, run.settings.drafter is not None) for output in run.outputs.values())
        passes = after.total - before.total
        found[Evidence.SHARED_STEPS] = max(steps - passes, 0) if passes else 0
        for name, evidence in _COUNTERS.items():
            if (count := getattr(after, name)) is not None:
                found[evidence] = count - (getattr(before, name) or 0)
    read = [len(one.prompt) - (run.outputs[one.id].cached_tokens or 0) for one in run.scenario.requests]
    if (chunk_size := run.settings.chunk_size) and (longer := sum(length > chunk_size for length in read)):
        found[Evidence.LONGER_THAN_A_CHUNK] = longer
    return found
