"""The reference engine as the subject of a run, on the bundled models or on a user's checkpoints."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.scenario import LoadAdapter, Scenario
from specparity.engine.settings import OWN_DRAFTER, Settings
from specparity.harness.checks.subject import UNSTATED
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.registry import find_client
from specparity.harness.core.checkpoints import MODELS, SERVED_ADAPTERS, SERVED_TARGET, locate_named
from specparity.harness.core.features import EngineInfo, Feature, check_offered, features_needed
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.tolerance import Tolerance
from specparity.harness.core.verdicts import Deferred, Unsupported
from specparity.harness.drivers.reference.as_server import AsServerDriver
from specparity.harness.drivers.reference.attention import claims_bit_identity
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.harness.drivers.served.command import Words
from specparity.harness.drivers.served.config import ServersConfig
from specparity.harness.drivers.served.driver import observed, took_effect
from specparity.harness.drivers.served.pool import Endpoint, log_folder
from specparity.harness.faults.planting import planted
from specparity.harness.judging.by_baseline import RunCache
from specparity.harness.oracle import DraftOracle, Oracle
from specparity.harness.oracle.architecture import refuse_unreadable
from specparity.harness.oracle.heads import drafter_kind
from specparity.harness.prompts import FolderTokenizer, text_prompts
from specparity.harness.prompts.groups import TextPrompts
from specparity.harness.prompts.records import Prompts
from specparity.harness.prompts.tiny import tiny_prompts

_ERRORS = {"float64": (1e-9, 1e-9), "float32": (3e-4, 1e-4), "float16": (0.45, 0.1), "bfloat16": (3.0, 0.8)}
"""The errors allowed in a logit and in a cached value of the bundled models. docs/suites.md gives the measurements."""
_REAL_ERRORS = {"float64": (1e-8, 1e-8), "float32": (5e-3, 5e-3), "float16": (0.5, 0.5), "bfloat16": (4.0, 4.0)}
_DRAFT_ERRORS = {"float64": 1e-9, "float32": 2e-4, "float16": 0.125, "bfloat16": 1.0}
"""The same for the scores of three draft steps by the noisiest drafter, which is a whole model."""
_QUIETER = {"eagle": 0.7, "eagle3": 0.7, "mtp": 0.7, "pard": 0.35, "dflash": 0.35}
_REAL_NEW_TOKENS, _REAL_PROMPTS = 16, 2


def _base_settings(options: Options, drafter: str) -> Settings:
    on_gpu = options.device == "cuda"
    dtype = options.dtype or ("bfloat16" if on_gpu else "float32" if options.model else "float64")
    backend = options.backend or ("triton" if on_gpu and dtype != "float64" else "torch")
    # Capturing is most of what a short run costs. The graph suites choose their own sizes.
    return Settings(
        drafter=drafter,
        graph_sizes=(3, 8),
        device=options.device,
        dtype=dtype,
        backend=backend,
        attention=options.attention,
    )


class ReferenceSubject:
    def __init__(self, options: Options) -> None:
        insist(options.model or not options.draft, "--draft needs --model")
        insist(options.model or not options.prompts, "--prompts needs --model: the bundled models have their own")
        self.options, self.bundled = options, options.model is None
        model, draft = (
            locate_named(name, refuse_unreadable) if name else None for name in (options.model, options.draft)
        )
        drafter = drafter_kind(draft) if draft else "ngram" if model else "eagle"
        self.settings = _base_settings(options, drafter)
        kind = RanksDriver if options.observe == "trace" else AsServerDriver
        self.driver = kind(model, draft, options.faults, options.timeout)
        self._oracle: Callable[..., Oracle] = cache(Oracle)
        self._faults = ExitStack()
        self._faults.enter_context(planted(options.faults))

    @cached_property
    def prompts(self) -> Prompts:
        if self.bundled:
            return tiny_prompts()
        info, scale = self.driver.describe(), 4 if self.options.full else 1
        return text_prompts(
            self._tokenizer,
            self.options.prompts,
            _REAL_NEW_TOKENS * scale,
            count=_REAL_PROMPTS * scale,
            seed=self.options.seed,
            eos_tokens=info.eos_tokens,
            vocab_size=info.vocab_size,
            context=info.context,
        )

    def oracle(self, settings: Settings) -> Oracle:
        dtype = "float64" if self.bundled or settings.dtype == "float64" else "float32"
        return self._oracle(
            self.driver.target_folder(settings), dtype, MODELS, "cpu" if self.bundled else settings.device
        )

    def draft_oracle(self, settings: Settings) -> DraftOracle | None:
        if settings.drafter is None:
            return None
        kind = "draft_model" if settings.drafter == OWN_DRAFTER else settings.drafter
        return self.oracle(settings).drafter(kind, self.driver.draft_folder(settings))

    def scorer(self, settings: Settings) -> Oracle:
        return self.oracle(settings)

    def tolerance(self, settings: Settings) -> Tolerance:
        logit, kv = (_ERRORS if self.bundled else _REAL_ERRORS)[settings.dtype]
        draft = 2 * logit * settings.num_steps
        if self.bundled:
            depth = math.sqrt(max(settings.num_steps / 3, 1))
            draft = _DRAFT_ERRORS[settings.dtype] * _QUIETER.get(str(settings.drafter), 1) * depth
        if settings.dtype == "float64":
            return Tolerance(logit, regret=0, kv=kv, between_settings=logit, draft=draft)
        noisy = Tolerance(logit, regret=2 * logit, kv=kv, draft=draft)
        # Tensor parallelism changes the order of sums, and no server promises identical bits.
        bit_identical = settings.backend == "triton" and claims_bit_identity(settings) and settings.tp == 1
        return replace(noisy, between_settings=0) if bit_identical and self.options.observe == "trace" else noisy

    @cached_property
    def _tokenizer(self) -> FolderTokenizer:
        return FolderTokenizer(self.driver.target_folder(self.settings))

    def decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens)

    def environment(self) -> dict[str, str]:
        settings = self.settings
        facts = {
            "engine": "reference",
            "dtype": settings.dtype,
            "backend": settings.backend,
            "observe": self.options.observe,
        }
        if self.options.prompts and isinstance(self.prompts, TextPrompts):
            facts["prompts_left_out"] = self.prompts.left_out
        return facts | {"model": self.options.model or "bundled", "draft": self.options.draft or settings.drafter or ""}

    def close(self) -> None:
        self.driver.close()
        self._faults.close()


_THE_SERVERS_OWN = ("device", "logprobs_after_penalties", "clips_last_step", "drafts_in_first_pass")
_NEEDS_AXIS = {Feature.TREES: "topk", Feature.GRAPHS: "graphs", Feature.LORA: "max_loras"}


class BundledAdapter:
    """One server at a time. None is up before the cases have said which they need."""

    def __init__(self, config: ServersConfig, models: EngineInfo) -> None:
        kind, command = find_client(config.engine), config.candidate.command
        insist(kind.features, f"the adapter for {config.engine} lists no `features`, which bundled = true needs")
        connection = replace(config.candidate.connection, model=str(MODELS / SERVED_TARGET))
        self.journal, self.logs = RunCache(), log_folder(config)
        self.version, self.starts = "", 0
        self._side = Endpoint(config, replace(config.candidate, connection=connection), kind, self.logs)
        self._usual, self._axes = config.settings, command.axes if command else frozenset()
        self._turn: Words | None = None if command else ()
        self._waiting: dict[Words, tuple[bool, bool, int]] = {}
        settable = {feature for feature, axis in _NEEDS_AXIS.items() if axis in self._axes or not command}
        self._info = replace(
            models,
            name=config.engine,
            features=kind.features | settable | {Feature.ORACLE},
            hints={one: f"flags for {_NEEDS_AXIS[one]} in the configuration" for one in _NEEDS_AXIS.keys() - settable},
            adapters=SERVED_ADAPTERS,
        )

    def describe(self) -> EngineInfo:
        return self._info

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        if settings.target != SERVED_TARGET:
            raise Unsupported(f"other engines are given only the {SERVED_TARGET} target")
        if settings.max_loras is None and any(isinstance(event, LoadAdapter) for event in scenario.events):
            settings = replace(settings, max_loras=len(SERVED_ADAPTERS))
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
        checked = self._checked(settings)
        self.version = checked.info.version
        own = {name: getattr(checked.info, name) for name in _THE_SERVERS_OWN}
        self._info = replace(self._info, hints={**checked.info.hints, **self._info.hints}, **own)
        effective = checked.run(lambda: took_effect(checked.client, settings, self._usual, self._axes))
        check_offered(checked.info, set(features_needed(settings, scenario)) - {Feature.GRAPHS})
        return observed(checked, settings, effective, scenario)

    def _checked(self, settings: Settings) -> CheckedClient:
        words = self._side.command.render(settings) if self._side.command else ()
        if words == self._turn:
            return self._side.checked(words)
        extras = sum(getattr(settings, axis) != getattr(settings.as_bare(), axis) for axis in self._axes)
        rank = (settings.drafter is not None, settings.topk > 1, extras)
        self._waiting[words] = min(rank, self._waiting.get(words, rank))
        raise Deferred(f"the server is not up with these settings in turn {self.starts}")


class BundledSubject:
    bundled = True

    def __init__(self, config: ServersConfig) -> None:
        self._inside = ReferenceSubject(Options())
        self.settings, self.prompts = config.settings, self._inside.prompts
        self.driver = BundledAdapter(config, self._inside.driver.describe())

    def oracle(self, settings: Settings) -> Oracle:
        return self._inside.oracle(settings)

    scorer = oracle

    def draft_oracle(self, settings: Settings) -> DraftOracle | None:
        return self._inside.draft_oracle(settings)

    def tolerance(self, settings: Settings) -> Tolerance:
        """That of the reference engine's plain backend in the same dtype."""
        return self._inside.tolerance(replace(settings, backend="torch"))

    def decode(self, tokens: Tokens) -> str:
        return self._inside.decode(tokens)

    def environment(self) -> dict[str, str]:
        driver = self.driver
        facts = {"engine": f"{driver.describe().name} {driver.version}".strip(), "baseline": "the oracle"}
        facts |= {"model": "bundled", "precision": self.settings.dtype, "device": driver.describe().device or UNSTATED}
        return facts | ({"server_starts": str(driver.starts), "logs": str(driver.logs)} if driver.logs else {})

    def begin_case(self, case_id: str) -> None:
        self.driver.journal.begin_case(case_id)

    def next_turn(self) -> None:
        self.driver.next_turn()

    def close(self) -> None:
        self.driver.close()
        self._inside.close()
