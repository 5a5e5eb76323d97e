"""`Client`, the class that speaks one engine's wire format, and the records that it takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.clients.trace_file import TraceFiles
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.prompts import Tokenizer

_SIZES = ("tp", "pp", "dp", "page_size", "chunk_size", "max_total_tokens")
"""Settings whose value on a server may exceed the reference engine's limits. Such a value is ignored."""
WHOLE_CACHES = ("auto", "float32", "float16", "bfloat16", "bf16")
"""The types of a KV cache that is not quantized."""


def not_neutral(settings: Mapping[str, Any], neutral: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """The settings that change acceptance: named in `neutral`, with a value that is neither None nor listed there."""
    return {name: settings[name] for name, values in neutral.items() if settings.get(name) not in (None, *values)}


@dataclass(frozen=True)
class Connection:
    """What the user said about one endpoint, the baseline or the candidate. A client has it as `self.connection`."""

    role: str = "candidate"
    """`baseline`, which must not speculate, or `candidate`, which is judged."""
    url: str | None = None
    """`--baseline` or `--candidate`, or the address of a server that specparity started."""
    model: str | None = None
    """`--model`: a folder or a Hugging Face name."""
    args: Mapping[str, Any] = field(default_factory=dict)
    """`--candidate-args`, or the endpoint's `args` in a configuration file. Their meaning is up to the client."""
    adapters: tuple[str, ...] = ()
    """The LoRA folders or names under `adapters` in a configuration file."""
    device: str = "cpu"
    """`--device`, for a client that loads the model itself."""
    dtype: str | None = None
    """`--dtype`, for a client that loads the model itself."""
    timeout: float = 120.0
    """`--timeout`: the seconds after which a call counts as hung."""
    key_variable: str | None = None
    """The environment variable that holds the API key."""
    may_flush: bool = False
    """Whether the client may empty caches or reconfigure the engine: specparity started it, or `--allow-flush`."""
    shared: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """One dictionary that the baseline's and the candidate's client both see."""
    log: Path | None = None
    """The file that gets the server's output, if specparity started it."""
    trace: Path | None = None
    """The folder into which a probe in the server writes, if one was asked for."""
    folder: Path | None = None
    """The folder in which the server runs, if specparity started it."""


@dataclass(frozen=True)
class Passes:
    """An engine's own counters since it started, from `Client.passes`. None stands for one that it does not keep."""

    total: int
    """Decoding steps, each of which serves a whole batch. vLLM adds the steps that only ended a prefill."""
    graphed: int | None
    """Decoding steps that replayed a graph."""
    padded: int | None = None
    """Replays of a graph that was larger than its batch."""
    preempted: int | None = None
    """Preemptions, which SGLang calls retractions."""


class Client(ABC):
    """Speaks to one engine with fixed settings. Subclass it, and pass `--engine MODULE:CLASS`.

    specparity makes one for the baseline and one for the candidate, each with its `Connection`, and handles
    concurrency, timeouts and scoring. `describe`, `tokenizer` and `generate` are required. Any exception other than
    `Refused` and `Unsupported` gives the verdict `engine_error`.
    """

    features: frozenset[Feature] = frozenset()
    """For a configuration with `bundled = true`: what the engine offers, read before any server is started."""
    concurrent = True
    """Calls come from several threads at once. If False, all come from one, from the constructor to `close`."""
    depth = 20
    """The most top logprobs that the engine lists at a position."""
    bans_eos = False
    """Set this if the engine meets `ignore_eos` by forbidding EOS, and not by generating past it."""
    option_names: tuple[str, ...] = ()
    """The keys that `EngineInfo.options` may have. Each gets a case, and cases are listed before `describe`."""
    real_tokens = True
    """False when the engine hides its token ids, and the client numbers pieces of text in their place."""
    refusals: tuple[str, ...] = ()
    """Texts of the exceptions with which a server declines settings at start-up. Such a start is `unsupported`."""
    probe: tuple[str, Path] | None = None
    """The engine's entry point group for plugins, and a file whose `register()` hooks it and writes a trace file."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @abstractmethod
    def describe(self) -> EngineInfo:
        """What the engine is and offers. It is called once, first, and may take an hour to load a model."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer: any object with the three methods of `Tokenizer`."""

    @abstractmethod
    def generate(self, call: Call) -> Output:
        """Serves one request. Raises `Refused` if the engine rejects it, and `Unsupported` if it cannot be sent."""

    def abandon(self, call: Call, after: int) -> Output:
        """For `Feature.ABORT`: aborts the request after `after` tokens, and returns those with the reason `abort`."""
        raise Unsupported("the client cannot abort a request")

    def answer(self, query: Query) -> Answer:
        """For `Feature.ROUTES`: serves one query in text. It raises as `generate` does."""
        raise Unsupported("the client cannot send a query in text")

    def upkeep(self, kind: str) -> None:
        """For `Feature.UPKEEP`: does one of `EngineInfo.upkeep`, and returns when the engine serves again."""
        raise Unsupported("the client makes no upkeep calls")

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        """For each n in `positions`, the likeliest tokens after the prompt and `tokens[:n]`. A baseline needs this.

        The logprobs come after penalties and options, and before temperature. The default calls `generate` with
        `logprobs`, and without those demands equal outputs. Override it if the engine can score tokens directly.
        """
        if call.shaped or Feature.LOGPROBS not in info.features:
            return score_by_replaying(self.generate, call, tokens, positions, info)
        return score_by_continuing(self.generate, call, tokens, positions, self.depth)

    def without_speculation(self) -> "Client | None":
        """A baseline client on the same loaded model, for an engine that needs no second server."""
        return None

    def stated(self) -> Mapping[str, Any]:
        """The fields of `Settings` that the engine reports about itself, such as `{"num_steps": 3}`."""
        return {}

    def acceptance_settings(self) -> Mapping[str, Any]:
        """The engine's settings that change which drafts it accepts. If there are any, acceptance is not judged."""
        return {}

    def effective(self, settings: Settings) -> Settings:
        """`settings` with the values from `stated` put in. There is no need to override it."""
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
        """The engine's counters, if it keeps any. They are the evidence for batching, graphs and preemptions."""
        return None

    def trace(self, ids: Sequence[str]) -> Iterable[Mapping[str, Any]]:
        """The records of what the engine did since the last call, as in docs/probes.md. Only `probe = true` asks.

        `ids` are those of the calls that have just been answered in full. By default this reads `Connection.trace`.
        Raise `Unsupported` to say why there are none, and the run goes on without them.
        """
        if self._trace_files is None:
            raise Unsupported("this client has no probe, and no `trace` folder is named")
        return self._trace_files.take(ids)

    @cached_property
    def _trace_files(self) -> TraceFiles | None:
        return TraceFiles(self.connection.trace) if self.connection.trace else None

    def close(self) -> None:  # noqa: B027
        """Releases what the client holds, at the end of the run."""
