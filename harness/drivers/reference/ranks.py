"""The reference engine on any number of ranks: deals requests to the replicas, and joins the ranks' runs into one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from specparity.engine.errors import InputError
from specparity.engine.model.config import ModelConfig
from specparity.engine.ranks.layout import UnsupportedSplit, check_split, leader, peers, places
from specparity.engine.ranks.shares import model_share
from specparity.engine.requests import Tokens
from specparity.engine.scenario import Abort, Scenario, ScenarioEvent, Submit
from specparity.engine.settings import Settings
from specparity.engine.trace import Released, Trace
from specparity.harness.checks.policy.ranks import collectives_agree, counts_agree, hosts_agree
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Crash, EngineError, Failure, Finding, Unsupported
from specparity.harness.drivers.reference.driver import ReferenceDriver, fitted, most_steps
from specparity.harness.drivers.reference.rank_processes import RankPool, has_a_gpu_each
from specparity.harness.drivers.reference.rank_runs import Order, RankStatus, Reply
from specparity.harness.drivers.reference.rank_threads import RankThreads

_AFFINITY_TOKENS = 4


def _replicas(settings: Settings) -> list[tuple[int, ...]]:
    return [peers(settings, leader(settings, replica), "stage", "shard") for replica in range(settings.dp)]


class RanksDriver(ReferenceDriver):
    """One rank runs in this process. More have a thread each, or a process in which `faults` are planted too."""

    def __init__(
        self,
        model: Path | None = None,
        draft: Path | None = None,
        faults: tuple[str, ...] = (),
        timeout: float = Options.timeout,
    ) -> None:
        super().__init__(model, draft)
        self.faults, self.timeout = faults, timeout
        self.pool: RankPool | None = None

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        """Raises `Failure` when ranks disagree, because then there is no one run to judge."""
        if settings.num_ranks == 1:
            return super().run(settings, scenario)
        self._check_split(settings)
        settings = fitted(settings, scenario, self.models(settings)[0].size("max_position_embeddings"))
        replies = self._play(settings, scenario)
        replicas = tuple(self._joined(settings, replies, replica) for replica in range(settings.dp))
        outputs = {id: output for run in replicas for id, output in run.outputs.items()}
        trace = Trace([event for run in replicas if run.trace for event in run.trace.events])
        return Run(settings, scenario, outputs, trace, replicas, most_at_once=max(run.most_at_once for run in replicas))

    def _check_split(self, settings: Settings) -> None:
        try:
            check_split(settings, *self.models(settings))
        except UnsupportedSplit as refusal:
            if self.model is None:
                raise
            raise Unsupported(str(refusal)) from None  # the user chose the model, and a suite the ranks

    def _pool(self, settings: Settings) -> RankPool | RankThreads:
        """Faults patch classes as they go, a user's kernel may end its process, and a user's model needs the cores."""
        if not (self.faults or settings.attention or self.model or has_a_gpu_each(settings)):
            return RankThreads(self)
        self.pool = self.pool or RankPool()
        return self.pool

    def _play(self, settings: Settings, scenario: Scenario) -> list[Reply]:
        pool = self._pool(settings)
        parts, step_limit = dealt(scenario, settings.dp), most_steps(scenario)
        orders = [Order(self.model, self.draft, self.faults, settings, part, step_limit) for part in parts]
        replies = pool.play([orders[place.replica] for place in places(settings)], self.timeout)
        rank, worst = min(enumerate(replies), key=lambda pair: pair[1].status)
        if worst.status is RankStatus.BAD_INPUT:
            raise InputError(worst.reason)
        if finding := min(self.disagreements(settings, replies), key=lambda finding: finding.step or 0, default=None):
            raise Failure(finding)
        if worst.status is not RankStatus.DONE:
            message = f"{worst.reason} (rank {rank})\nThat rank's last output:\n{pool.last_output(rank)}"
            raise Crash(message, worst.crash) if worst.crash else EngineError(message)
        return replies

    def disagreements(self, settings: Settings, replies: list[Reply]) -> Iterator[Finding]:
        for members in _replicas(settings):
            yield from counts_agree({rank: replies[rank].log for rank in members})
            traces = {rank: run.trace for rank in members if (run := replies[rank].run) and run.trace}
            yield from hosts_agree(traces) if traces else ()
        whole = min(reply.status for reply in replies) >= RankStatus.LEFT_WAITING
        yield from collectives_agree({rank: reply.log for rank, reply in enumerate(replies)}, whole)

    def _joined(self, settings: Settings, replies: list[Reply], replica: int) -> Run:
        runs = [run for rank in _replicas(settings)[replica] if (run := replies[rank].run)]
        models = zip(("target", "draft"), self.models(settings), strict=True)
        copies = {cache: max(1, settings.tp // ModelConfig.of(model).kv_heads) for cache, model in models if model}
        return joined(runs, replies[leader(settings, replica)].log, copies)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = None
        model_share.cache_clear()


def dealt(scenario: Scenario, replicas: int) -> list[Scenario]:
    """Each replica's part of a scenario. Requests are dealt in turn, but those with a common start stay together."""
    by_start: dict[Tokens, int] = {}
    homes = {
        request.id: by_start.setdefault(request.prompt[:_AFFINITY_TOKENS], len(by_start) % replicas)
        for request in scenario.requests
    }

    def concerns(event: ScenarioEvent, replica: int) -> bool:
        if isinstance(event, Submit | Abort):
            return homes[event.request.id if isinstance(event, Submit) else event.request_id] == replica
        return True

    return [Scenario(tuple(event for event in scenario.events if concerns(event, n))) for n in range(replicas)]


def _routing(by_stage: Sequence[tuple[Tokens, ...] | None]) -> tuple[Tokens, ...] | None:
    routed = [rows for rows in by_stage if rows is not None]
    return tuple(tuple(chain(*row)) for row in zip(*routed, strict=True)) if routed else None


def _released(stages: list[tuple[Released, ...]], copies: Mapping[str, int]) -> Released:
    kv = {
        cache: np.concatenate([np.concatenate([one.kv[cache] for one in s[:: copies[cache]]], 3) for s in stages])
        for cache in stages[-1][0].kv
    }
    return replace(stages[-1][0], kv=kv, routing=_routing([shards[0].routing for shards in stages]))


def joined(runs: list[Run], log: Trace, copies: Mapping[str, int]) -> Run:
    """The leader's run, with the layers and heads of all its replica's `runs`. `copies` shards hold each KV head."""
    tp = runs[0].settings.tp
    leader, releases = runs[-tp], zip(*(run.trace.of(Released) for run in runs if run.trace), strict=True)
    whole = (_released([parts[n : n + tp] for n in range(0, len(parts), tp)], copies) for parts in releases)
    assert leader.trace is not None
    events = [next(whole) if isinstance(event, Released) else event for event in leader.trace.events]
    outputs = {
        id: replace(output, routing=_routing([run.outputs[id].routing for run in runs[::tp]]))
        for id, output in leader.outputs.items()
    }
    return replace(leader, outputs=outputs, trace=Trace(events + log.events))
