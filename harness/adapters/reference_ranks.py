"""The reference engine on any number of ranks."""

from collections.abc import Iterator
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.engine.model.config import Config
from specparity.engine.ranks.layout import UnsupportedSplit, check_split, leader, peers, places
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import Trace
from specparity.harness.adapters.protocol import Run
from specparity.harness.adapters.reference import ReferenceAdapter, fitted, most_steps
from specparity.harness.adapters.reference_ranks_parts import dealt, joined
from specparity.harness.adapters.reference_ranks_pool import RankPool
from specparity.harness.adapters.reference_ranks_process import Ending, Order, Reply
from specparity.harness.checks.ranks import collectives_agree, counts_agree, hosts_agree
from specparity.harness.options import Options
from specparity.harness.verdicts import Crash, EngineError, Failure, Finding, Unsupported


def _replicas(settings: Settings) -> list[tuple[int, ...]]:
    return [peers(settings, leader(settings, replica), "stage", "shard") for replica in range(settings.dp)]


class RanksAdapter(ReferenceAdapter):
    """One rank runs in this process. More have a process each, in which `faults` are planted too."""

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

    def _play(self, settings: Settings, scenario: Scenario) -> list[Reply]:
        pool = self.pool = self.pool or RankPool()
        parts, step_limit = dealt(scenario, settings.dp), most_steps(scenario)
        orders = [Order(self.model, self.draft, self.faults, settings, part, step_limit) for part in parts]
        replies = pool.play([orders[place.replica] for place in places(settings)], self.timeout)
        rank, worst = min(enumerate(replies), key=lambda pair: pair[1].ending)
        if worst.ending is Ending.BAD_INPUT:
            raise InputError(worst.reason)
        if finding := min(self.disagreements(settings, replies), key=lambda finding: finding.step or 0, default=None):
            raise Failure(finding)
        if worst.ending is not Ending.DONE:
            message = f"{worst.reason} (rank {rank})\nThat rank's last output:\n{pool.last_output(rank)}"
            raise Crash(message, worst.crash) if worst.crash else EngineError(message)
        return replies

    def disagreements(self, settings: Settings, replies: list[Reply]) -> Iterator[Finding]:
        for members in _replicas(settings):
            yield from counts_agree({rank: replies[rank].log for rank in members})
            traces = {rank: run.trace for rank in members if (run := replies[rank].run) and run.trace}
            yield from hosts_agree(traces) if traces else ()
        whole = min(reply.ending for reply in replies) >= Ending.LEFT_WAITING
        yield from collectives_agree({rank: reply.log for rank, reply in enumerate(replies)}, whole)

    def _joined(self, settings: Settings, replies: list[Reply], replica: int) -> Run:
        runs = [run for rank in _replicas(settings)[replica] if (run := replies[rank].run)]
        models = zip(("target", "draft"), self.models(settings), strict=True)
        copies = {cache: max(1, settings.tp // Config.of(model).kv_heads) for cache, model in models if model}
        return joined(runs, replies[leader(settings, replica)].log, copies)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = None
