"""Plays a scenario on the reference engine, and says where it was if it crashes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from traceback import walk_tb

from specparity import engine
from specparity.engine.engine import Engine
from specparity.engine.errors import InputError
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.ranks.single import Ranks
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, ScenarioEvent, Submit, UnloadAdapter, Wait
from specparity.engine.settings import Settings
from specparity.engine.trace import Replayed
from specparity.harness.core.checkpoints import locate
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Crash, EngineError, Finding, Phase
from specparity.harness.drivers.folders import ModelFolders

BUNDLED_ADAPTERS = ("lora_a", "lora_b", "lora_repeat")
_STEPS_PER_TOKEN = 4
"""An engine that takes more steps than this for each token of a scenario is stuck."""
_ENGINE = Path(engine.__file__).parent
PHASES = {
    "Caches.hit": Phase.CACHE_REUSE,
    "Caches.attach": Phase.CACHE_REUSE,
    "Caches.commit": Phase.CACHE_REUSE,
    "Worker.prefill": Phase.PREFILL,
    "Buffers.load": Phase.GRAPH_DISPATCH,
    "Worker.draft": Phase.DRAFT,
    "Worker.verify": Phase.VERIFY,
    "Worker.decode": Phase.ACCEPT,
    "Worker.compact": Phase.COMPACT,
    "Worker.extend": Phase.DRAFT_EXTEND,
    "Worker.draft_chunks": Phase.DRAFT_EXTEND,
    "Stops.cut": Phase.STOP,
}
"""The phase of a crash, by the innermost of these calls in its traceback. Outside them all it is accounting."""


def fitted(settings: Settings, scenario: Scenario, model_limit: int) -> Settings:
    """The settings with no more length and graph sizes than the scenario needs. Graphs attend over the full length."""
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


class ReferenceDriver:
    """Builds a fresh engine of one rank for each scenario, with its trace on."""

    drafts_trees = False
    """Whether `draft` is of a kind that can. The oracle tells the kind, so whoever opens the driver sets this."""

    def __init__(self, model: Path | None = None, draft: Path | None = None) -> None:
        self.model, self.draft, self.folders = model, draft, ModelFolders(model, draft)
        self.checkpoint: Callable[..., Checkpoint] = cache(Checkpoint)

    def describe(self) -> EngineInfo:
        return self._info

    @cached_property
    def _info(self) -> EngineInfo:
        bundled, target = self.model is None, self.checkpoint(self.folders.of_target(Settings()))
        missing = set() if bundled else {Feature.LORA} if self.drafts_trees else {Feature.LORA, Feature.TREES}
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
        draft = self.folders.of_drafter(settings)
        return self.checkpoint(self.folders.of_target(settings)), self.checkpoint(draft) if draft else None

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

    def play(self, engine: Engine, event: ScenarioEvent, step_limit: int) -> None:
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
        """Does nothing, as it holds only memory."""


def crash(error: Exception, step: int | None) -> Crash:
    """An exception of the engine's as a `Crash`, with its phase and place. `step` is None at start-up."""
    frames = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    phases = [PHASES[code.co_qualname] for code, _ in frames if code.co_qualname in PHASES]
    phase = Phase.WARMUP if step is None else phases[-1] if phases else Phase.ACCOUNTING
    own = [(code, line) for code, line in frames if Path(code.co_filename).is_relative_to(_ENGINE)]
    code, line = (own or frames)[-1]
    kind, when = type(error).__name__, "at start-up" if step is None else f"in step {step}, in {phase}"
    place = f"{code.co_qualname} ({Path(code.co_filename).name}, line {line})"
    finding = Finding(phase, f"the engine crashed with {kind} in {code.co_qualname}", step=step or 0, actual=str(error))
    return Crash(f"the engine crashed {when}: {kind}: {error}\n  in {place}", finding)
