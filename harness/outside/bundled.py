"""An outside engine that serves the bundled models. The oracle and the goldens judge it, so it needs no baseline."""

from dataclasses import replace

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.scenario import LoadAdapter, Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.protocol import EngineInfo, Feature, Run
from specparity.harness.adapters.registry import find_client
from specparity.harness.checkpoints import MODELS
from specparity.harness.inside import ReferenceSubject
from specparity.harness.options import Options
from specparity.harness.oracle import DraftOracle, Oracle
from specparity.harness.outside.command import Words
from specparity.harness.outside.config import Config
from specparity.harness.outside.effective import took_effect
from specparity.harness.outside.guard import Guard
from specparity.harness.outside.pair import Journal
from specparity.harness.outside.player import observed
from specparity.harness.outside.side import Side
from specparity.harness.outside.stage import log_folder
from specparity.harness.ready import ADAPTERS, TARGET
from specparity.harness.requirements import check_offered, features_needed
from specparity.harness.subject import UNSTATED
from specparity.harness.tolerance import Tolerance
from specparity.harness.verdicts import Deferred, Unsupported

_THE_SERVERS_OWN = ("device", "logprobs_after_penalties", "clips_last_step", "drafts_in_first_pass")
_NEEDS_AXIS = {Feature.TREES: "topk", Feature.GRAPHS: "graphs", Feature.LORA: "max_loras"}


class BundledAdapter:
    """One server at a time. None is up before the cases have said which they need."""

    def __init__(self, config: Config, models: EngineInfo) -> None:
        kind, command = find_client(config.engine), config.candidate.command
        insist(kind.features, f"the adapter for {config.engine} lists no `features`, which bundled = true needs")
        connection = replace(config.candidate.connection, model=str(MODELS / TARGET))
        self.journal, self.logs = Journal(), log_folder(config)
        self.version, self.starts = "", 0
        self._side = Side(config, replace(config.candidate, connection=connection), kind, self.logs)
        self._usual, self._axes = config.settings, command.axes if command else frozenset()
        self._turn: Words | None = None if command else ()
        self._waiting: dict[Words, tuple[bool, bool, int]] = {}
        settable = {feature for feature, axis in _NEEDS_AXIS.items() if axis in self._axes or not command}
        self._info = replace(
            models,
            name=config.engine,
            features=kind.features | settable | {Feature.ORACLE},
            hints={one: f"flags for {_NEEDS_AXIS[one]} in the configuration" for one in _NEEDS_AXIS.keys() - settable},
            adapters=ADAPTERS,
        )

    def describe(self) -> EngineInfo:
        return self._info

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        if settings.target != TARGET:
            raise Unsupported(f"other engines are given only the {TARGET} target")
        if settings.max_loras is None and any(isinstance(event, LoadAdapter) for event in scenario.events):
            settings = replace(settings, max_loras=len(ADAPTERS))
        return self.journal.run(settings, scenario, self._play)

    def next_turn(self) -> None:
        """A case compares its run with plainer ones, so with the plainest server last each starts once."""
        if self._waiting:
            self._side.stop()
            self._turn = max(self._waiting, key=self._waiting.__getitem__)
            self._waiting.clear()
            self.starts += 1

    def close(self) -> None:
        self._side.stop()

    def _play(self, settings: Settings, scenario: Scenario) -> Run:
        guard = self._guard(settings)
        self.version = guard.info.version
        own = {name: getattr(guard.info, name) for name in _THE_SERVERS_OWN}
        self._info = replace(self._info, hints={**guard.info.hints, **self._info.hints}, **own)
        effective = guard.run(lambda: took_effect(guard.client, settings, self._usual, self._axes))
        check_offered(guard.info, set(features_needed(settings, scenario)) - {Feature.GRAPHS})
        return observed(guard, settings, effective, scenario)

    def _guard(self, settings: Settings) -> Guard:
        words = self._side.command.render(settings) if self._side.command else ()
        if words == self._turn:
            return self._side.guard(words)
        extras = sum(getattr(settings, axis) != getattr(settings.as_bare(), axis) for axis in self._axes)
        rank = (settings.drafter is not None, settings.topk > 1, extras)
        self._waiting[words] = min(rank, self._waiting.get(words, rank))
        raise Deferred(f"the server is not up with these settings in turn {self.starts}")


class BundledSubject:
    bundled = True

    def __init__(self, config: Config) -> None:
        self._inside = ReferenceSubject(Options())
        self.settings, self.prompts = config.settings, self._inside.prompts
        self.adapter = BundledAdapter(config, self._inside.adapter.describe())

    def oracle(self, settings: Settings) -> Oracle:
        return self._inside.oracle(settings)

    reference = oracle

    def draft_oracle(self, settings: Settings) -> DraftOracle | None:
        return self._inside.draft_oracle(settings)

    def tolerance(self, settings: Settings) -> Tolerance:
        """That of the reference engine's plain backend in the same dtype."""
        return self._inside.tolerance(replace(settings, backend="torch"))

    def decode(self, tokens: Tokens) -> str:
        return self._inside.decode(tokens)

    def environment(self) -> dict[str, str]:
        adapter = self.adapter
        facts = {"engine": f"{adapter.describe().name} {adapter.version}".strip(), "baseline": "the oracle"}
        facts |= {"model": "bundled", "precision": self.settings.dtype, "device": adapter.describe().device or UNSTATED}
        return facts | ({"server_starts": str(adapter.starts), "logs": str(adapter.logs)} if adapter.logs else {})

    def begin_case(self, case_id: str) -> None:
        self.adapter.journal.begin_case(case_id)

    def next_turn(self) -> None:
        self.adapter.next_turn()

    def close(self) -> None:
        self.adapter.close()
        self._inside.close()
