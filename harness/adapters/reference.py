"""The reference engine behind the adapter protocol."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from specparity.engine.engine import Engine
from specparity.engine.errors import InputError
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.ranks.single import Ranks
from specparity.engine.scenario import Abort, Event, Evict, LoadAdapter, Scenario, Submit, UnloadAdapter, Wait
from specparity.engine.settings import DRAFT_CONFIG_KEYS, OWN_DRAFTER, Settings
from specparity.engine.trace import Replayed
from specparity.harness.adapters.protocol import EngineInfo, Feature, Run
from specparity.harness.adapters.reference_crashes import crash
from specparity.harness.checkpoints import locate
from specparity.harness.edited import edited_copy
from specparity.harness.verdicts import EngineError

BUNDLED_ADAPTERS = ("lora_a", "lora_b", "lora_repeat")
_STEPS_PER_TOKEN = 4
"""An engine that takes more steps than this for each token of a scenario is stuck."""


def fitted(settings: Settings, scenario: Scenario, model_limit: int) -> Settings:
    """Static shapes make a graph attend over the whole table, so an engine gets no more than the scenario needs."""
    longest = max((len(request.prompt) + request.max_new_tokens for request in scenario.requests), default=2)
    has_adapters = any(isinstance(event, LoadAdapter) for event in scenario.events)
    sizes = settings.capture_sizes
    largest = next((size for size in sizes if size >= len(scenario.requests)), sizes[-1])
    return replace(
        settings,
        graph_sizes=tuple(size for size in sizes if size <= largest),
        max_model_len=settings.max_model_len or min(longest, model_limit),
        max_loras=settings.max_loras or (2 if has_adapters else None),
    )


def most_steps(scenario: Scenario) -> int:
    return _STEPS_PER_TOKEN * sum(len(one.prompt) + one.max_new_tokens for one in scenario.requests)


class ReferenceAdapter:
    """`model` and `draft` replace the bundled checkpoints that the settings name."""

    def __init__(self, model: Path | None = None, draft: Path | None = None) -> None:
        self.model, self.draft = model, draft
        self.checkpoint: Callable[..., Checkpoint] = cache(Checkpoint)

    def target_folder(self, settings: Settings) -> Path:
        return self.model or locate(settings.target)

    def draft_folder(self, settings: Settings) -> Path | None:
        if settings.drafter in (None, "ngram"):
            return None
        own = settings.drafter == OWN_DRAFTER
        folder = self.target_folder(settings) if own else self.draft or locate(str(settings.drafter))
        return self._with_config(folder, settings.draft_config) if settings.draft_config else folder

    @cached_property
    def _with_config(self) -> Callable[[Path, tuple[tuple[str, float], ...]], Path]:
        """Copies of drafters with other entries in their config.json. They last as long as this adapter."""
        scratch = TemporaryDirectory(prefix="specparity-drafts-")
        return cache(
            lambda folder, entries: edited_copy(
                Path(scratch.name), folder, **{name: DRAFT_CONFIG_KEYS[name](value) for name, value in entries}
            )
        )

    def describe(self) -> EngineInfo:
        return self._info

    @cached_property
    def _info(self) -> EngineInfo:
        bundled, target = self.model is None, self.checkpoint(self.target_folder(Settings()))
        parallel = self.draft is None or {"pard_token", "target_layer_ids"} & self.checkpoint(self.draft).config.keys()
        missing = set() if bundled else {Feature.LORA, Feature.TREES} if parallel else {Feature.LORA}
        return EngineInfo(
            name="reference",
            version=version("specparity"),
            model="bundled" if self.model is None else str(self.model),
            features=frozenset(Feature) - missing,
            eos_tokens=tuple(sorted(target.eos_tokens)),
            hints={
                Feature.LORA: "the bundled models, which come with adapters",
                Feature.TREES: "a --draft that grows trees",
            },
            adapters=BUNDLED_ADAPTERS if bundled else (),
            vocab_size=target.size("vocab_size"),
            context=target.size("max_position_embeddings"),
        )

    def models(self, settings: Settings) -> tuple[Checkpoint, Checkpoint | None]:
        draft = self.draft_folder(settings)
        return self.checkpoint(self.target_folder(settings)), self.checkpoint(draft) if draft else None

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        settings = fitted(settings, scenario, self.models(settings)[0].size("max_position_embeddings"))
        return self.run_rank(settings, scenario, most_steps(scenario), Ranks())

    def run_rank(self, settings: Settings, scenario: Scenario, step_limit: int, ranks: Ranks) -> Run:
        engine, at_once = None, 0
        try:
            engine = Engine(settings, *self.models(settings), trace=True, ranks=ranks)
            for event in (*scenario.events, Wait()):
                self.play(engine, event, step_limit)
                at_once = max(at_once, len(engine.scheduler.waiting) + len(engine.scheduler.running))
            outputs = {request.id: engine.output(request.id) for request in scenario.requests}
        except (InputError, EngineError):
            raise
        except Exception as error:
            raise crash(error, engine.steps if engine else None) from error
        for key, graph in engine.graphs.graphs.items():
            engine.recorder.emit(Replayed, key, graph.replays)
        return Run(settings, scenario, outputs, engine.recorder.trace, most_at_once=at_once)

    def play(self, engine: Engine, event: Event, step_limit: int) -> None:
        match event:
            case Submit(request):
                engine.submit(request)
            case Abort(request_id):
                engine.abort(request_id)
            case Evict(name, keep):
                engine.evict(name, keep)
            case LoadAdapter(name, source):
                engine.load_adapter(name, self.checkpoint(locate(source), "adapter_config.json"))
            case UnloadAdapter(name):
                engine.unload_adapter(name)
            case Wait(steps):
                for _ in range(step_limit if steps is None else steps):
                    if not engine.busy:
                        return
                    engine.step()
                if steps is None and engine.busy:
                    raise EngineError(f"the engine hung: its requests are not done after {engine.steps} steps")

    def close(self) -> None:
        """It holds nothing but memory."""
