"""`Client`, the one class that stands for another project's engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError
from specparity.engine.requests import Output
from specparity.engine.settings import Settings
from specparity.harness.clients.calls import (
    Call,
    Row,
    score_by_continuing,
    score_by_replaying,
)
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.prompts import Tokenizer

_SIZES = ("tp", "pp", "dp", "page_size", "chunk_size", "max_total_tokens")
"""A server's may exceed the reference engine's limits, which is no reason to leave it unjudged."""
WHOLE_CACHES = ("auto", "float32", "float16", "bfloat16", "bf16")
"""The types of a KV cache that is not quantized."""


def not_neutral(settings: Mapping[str, Any], neutral: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Those of the settings that `neutral` names whose value is neither None nor one that it lists."""
    return {name: settings[name] for name, values in neutral.items() if settings.get(name) not in (None, *values)}


@dataclass(frozen=True)
class Connection:
    """What the user said about one side of the comparison."""

    role: str = "candidate"
    """`baseline`, which must not speculate, or `candidate`."""
    url: str | None = None
    model: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    """`--candidate-args`, or the side's `args` in a configuration file."""
    adapters: tuple[str, ...] = ()
    device: str = "cpu"
    dtype: str | None = None
    timeout: float = 120.0
    key_variable: str | None = None
    """The environment variable that holds the API key."""
    may_flush: bool = False
    """Whether the client may empty caches or reconfigure the engine: we started it, or the user allowed it."""
    shared: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """One dictionary for all the clients of a run."""
    log: Path | None = None
    """The file that gets the server's output, if we started it."""


@dataclass(frozen=True)
class Passes:
    """An engine's own counts since it started. None stands for one that it does not keep."""

    total: int
    """Decoding steps, each of which serves a whole batch. vLLM adds the steps that only ended a prefill."""
    graphed: int | None
    """Those that replayed a graph."""
    padded: int | None = None
    """Replays of a graph that was larger than its batch."""
    preempted: int | None = None
    """Requests that gave their pages back unfinished, to be read again later."""


class Client(ABC):
    """One engine with fixed settings. Methods are called from several threads at once."""

    features: frozenset[Feature] = frozenset()
    """What the engine can be started with, for a configuration that is `bundled`. It is read before any start."""
    concurrent = True
    """If it is false, every call comes from one and the same thread, the constructor and `close` included."""
    depth = 20
    """How many of the likeliest tokens the engine can list at a position."""
    bans_eos = False
    """Whether the engine meets `ignore_eos` by forbidding EOS, and not by generating past it."""
    option_names: tuple[str, ...] = ()
    """The keys that `EngineInfo.options` may have. Each gets a case, and cases are listed before any engine is up."""
    real_tokens = True
    """False when the engine hides its token ids, and the client numbers pieces of text in their place."""
    refusals: tuple[str, ...] = ()
    """Parts of the exceptions with which the engine, at its start, declines a combination of settings by design."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def describe(self) -> EngineInfo:
        """Find out what the engine offers. Called once, before anything else."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def generate(self, call: Call) -> Output:
        """Raise `Refused` when the engine rejects the request, and `Unsupported` when it cannot be put to it."""

    def abandon(self, call: Call, after: int) -> Output:
        """Give the request up once `after` tokens have come. Needed for `Feature.ABORT`."""
        raise Unsupported("the adapter cannot abort a request")

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        """The likeliest tokens at each of `positions`, given the prompt and `tokens` up to there.

        Their logprobs are those after the request's penalties and options, and before its temperature.
        """
        if call.shaped or Feature.LOGPROBS not in info.features:
            return score_by_replaying(self.generate, call, tokens, positions, info)
        return score_by_continuing(self.generate, call, tokens, positions, self.depth)

    def without_speculation(self) -> "Client | None":
        """The baseline, for an engine that can serve both sides from one loaded model."""
        return None

    def stated(self) -> Mapping[str, Any]:
        """The fields of `Settings` that the engine can report, with the values that took effect."""
        return {}

    def acceptance_settings(self) -> Mapping[str, Any]:
        """The engine's own settings, by name, that make it accept other drafts than its drafter and shape imply."""
        return {}

    def effective(self, settings: Settings) -> Settings:
        """The settings as they took effect."""
        stated = self.stated()
        try:
            found = replace(settings, **{name: value for name, value in stated.items() if name not in _SIZES})
            for name in (name for name in _SIZES if name in stated):
                with suppress(InputError):
                    found = replace(found, **{name: stated[name]})
            if settings.num_draft_tokens is None and found.shape == replace(found, num_draft_tokens=None).shape:
                return replace(found, num_draft_tokens=None)
        except InputError as error:
            raise Unsupported(f"the engine runs with settings that specparity cannot describe: {error}") from error
        return found

    def passes(self) -> Passes | None:
        """The engine's own count since it started, if it keeps one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release what the client holds."""
