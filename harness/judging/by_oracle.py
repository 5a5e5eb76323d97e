"""An engine that is held to the oracle: the reference engine or a server, on the bundled models or a user's."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import DRAFTER_TRAITS, DTYPES, OWN_DRAFTER, Settings
from specparity.harness.checks.subject import UNSTATED
from specparity.harness.core.checkpoints import MODELS, locate_named
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Driver
from specparity.harness.core.tolerance import Tolerance, against_the_oracle
from specparity.harness.drivers.folders import FamilyFolders, ModelFolders
from specparity.harness.drivers.reference.as_server import AsProbedDriver, AsServerDriver
from specparity.harness.drivers.reference.attention import claims_bit_identity
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.harness.drivers.served.config import ServersConfig
from specparity.harness.drivers.served.driver import ServedDriver, before_any_start, same_drafter
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.faults.planting import planted
from specparity.harness.oracle import DraftOracle, Oracle, drafter_kind
from specparity.harness.oracle.architecture import refuse_unreadable
from specparity.harness.oracle.drafters.inner_mtp import head_weights
from specparity.harness.oracle.drafting import kind_beside
from specparity.harness.oracle.transformers_target import refuse_unknown
from specparity.harness.prompts import FolderTokenizer, text_prompts
from specparity.harness.prompts.groups import TextPrompts
from specparity.harness.prompts.records import Prompts
from specparity.harness.prompts.tiny import tiny_prompts

_REAL_NEW_TOKENS, _REAL_PROMPTS = 16, 2


@dataclass
class OracleSubject:
    options: Options
    driver: Driver
    settings: Settings
    folders: ModelFolders
    facts: Callable[[], dict[str, str]]
    """What the report says about the engine."""
    on_close: ExitStack = field(default_factory=ExitStack)
    _oracle: Callable[..., Oracle] = field(default_factory=lambda: cache(Oracle))

    @property
    def bundled(self) -> bool:
        return self.folders.model is None

    @property
    def _tiny(self) -> bool:
        """The bundled models or a family's. They share their tokenizer and their tolerances, but no goldens."""
        return self.bundled or isinstance(self.folders, FamilyFolders)

    @cached_property
    def prompts(self) -> Prompts:
        if self._tiny:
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
        device = "cpu" if self._tiny else settings.device
        conventions = self.driver.describe().penalty_conventions if self.options.outside else frozenset()
        return self._oracle(self.folders.of_target(settings), dtype, MODELS, device, conventions)

    scorer = oracle

    def draft_oracle(self, settings: Settings) -> DraftOracle | None:
        """The oracle's drafter. None for another engine's n-gram lookup, or a drafter without its checkpoint."""
        kind, own = settings.drafter, settings.drafter == OWN_DRAFTER
        has_weights = (own or self._tiny or self.folders.draft) and self.folders.of_drafter(settings)
        if kind is None or (self.options.outside and not has_weights):
            return None
        folder, conventions = self.folders.of_drafter(settings), self.driver.describe().head_conventions
        return self.oracle(settings).drafter("draft_model" if own else kind, folder, conventions)

    def tolerance(self, settings: Settings) -> Tolerance:
        drafter = self.draft_oracle(settings) if self.bundled else None
        noise = drafter.noise if drafter else 1.0
        tolerance = against_the_oracle(settings.dtype, settings.num_steps, noise, bundled=self._tiny)
        # Tensor parallelism changes the order of sums, and no server promises identical bits.
        ours = not self.options.from_outside and settings.backend == "triton" and settings.tp == 1
        return replace(tolerance, between_settings=0) if ours and claims_bit_identity(settings) else tolerance

    @cached_property
    def _tokenizer(self) -> FolderTokenizer:
        return FolderTokenizer(self.folders.of_target(self.settings))

    def decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens)

    def environment(self) -> dict[str, str]:
        facts = self.facts() | {"model": self.options.model or ("bundled" if self.bundled else str(self.folders.model))}
        if self.options.prompts and isinstance(self.prompts, TextPrompts):
            facts["prompts_left_out"] = self.prompts.left_out
        return facts

    def close(self) -> None:
        self.driver.close()
        self.on_close.close()


def _folders(options: Options) -> ModelFolders:
    insist(options.model or not options.draft, "--draft needs --model")
    insist(options.model or not options.prompts, "--prompts needs --model: the bundled models have their own")
    vet = refuse_unknown if options.outside else refuse_unreadable
    return ModelFolders(*(locate_named(name, vet) if name else None for name in (options.model, options.draft)))


def reference_subject(options: Options, *, already_planted: bool = False) -> OracleSubject:
    """The reference engine, with the faults of `options` planted until it is closed."""
    folders, on_gpu = _folders(options), options.device == "cuda"
    dtype = options.dtype or ("bfloat16" if on_gpu else "float32" if options.model else "float64")
    settings = Settings(
        drafter=drafter_kind(folders.draft) if folders.draft else "ngram" if folders.model else "eagle",
        graph_sizes=(3, 8),  # Capturing is most of what a short run costs. The graph suites choose their own sizes.
        device=options.device,
        dtype=dtype,
        backend=options.backend or ("triton" if on_gpu and dtype != "float64" else "torch"),
        attention=options.attention,
    )
    kind = {"trace": RanksDriver, "probe": AsProbedDriver, "outputs": AsServerDriver}[options.observe]
    driver = kind(folders.model, folders.draft, options.faults, options.timeout)
    driver.drafts_trees = DRAFTER_TRAITS[str(settings.drafter)].trees
    facts = {"engine": "reference", "dtype": dtype, "backend": settings.backend, "observe": options.observe}
    facts["draft"] = options.draft or str(settings.drafter)
    subject = OracleSubject(options, driver, settings, driver.folders, facts.copy)
    subject.on_close.enter_context(planted(() if already_planted else options.faults))
    return subject


def served_subject(config: ServersConfig) -> OracleSubject:
    """A server on the bundled models, or with `--oracle` on the checkpoints of `--model` and `--draft`."""
    options, folders = config.options, FamilyFolders(config.family) if config.family else _folders(config.options)
    target = Oracle(folders.of_target(config.settings))  # It refuses a model before a server is started for it.
    if folders.draft:
        config = replace(config, settings=replace(config.settings, drafter=kind_beside(target.target, folders.draft)))
    models = EngineInfo(config.engine, "", options.model or "bundled", frozenset(), None, target.eos_tokens)
    pool = ServerPool(config, baseline_optional=True)
    with ExitStack() as undo:
        undo.callback(pool.close)
        if config.bundled:
            driver = ServedDriver(pool, before_any_start(pool, replace(models, vocab_size=target.vocab_size)))
        else:
            driver = _on_own_checkpoints(pool, target.vocab_size)
            if pool.config.settings.drafter == "mtp" and head_weights(target.target.decoder).stored:
                folders.draft = folders.draft or folders.model
        undo.pop_all()

    def facts() -> dict[str, str]:
        info = driver.describe()
        found = {"engine": f"{info.name} {info.version}".strip(), "baseline": "the oracle"}
        found |= {"precision": pool.config.settings.dtype, "device": info.device or UNSTATED}
        found["observe"] = "probe" if config.probe else "outputs"
        starts = {"server_starts": str(pool.starts + (not config.bundled)), "logs": str(pool.logs)}
        return found | starts if pool.logs else found

    return OracleSubject(options, driver, pool.config.settings, folders, facts)


def _on_own_checkpoints(pool: ServerPool, vocab_size: int) -> ServedDriver:
    """Asks the server for its precision and its drafter, which the oracle must know."""
    config, checked = pool.config, pool.candidate()
    info, stated = checked.info, checked.stated()
    insist(checked.client.real_tokens, f"--oracle needs token ids, and {info.name} does not show them")
    insist(checked.precision_known, f"{info.name} does not say its precision, which the oracle needs: give --precision")
    insist(info.precision in DTYPES, f"the oracle cannot judge {info.precision} weights; give --baseline URL instead")
    drafter = stated.get("drafter", config.settings.drafter)
    insist(drafter, f"{info.name} runs without speculation")
    fits = same_drafter(drafter, config.settings.drafter)
    insist(fits or not config.options.draft, f"{info.name} drafts with {drafter}, and --draft is of another kind")
    pool.config = replace(config, settings=replace(config.settings, dtype=str(info.precision), drafter=drafter))
    # The oracle knows neither the server's own options nor where its LoRA adapters lie.
    features = info.features - {Feature.LORA} | {Feature.ORACLE}
    info = replace(info, features=features, adapters=(), options={}, vocab_size=vocab_size)
    return ServedDriver(pool, info)
