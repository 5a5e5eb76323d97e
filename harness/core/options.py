"""What the user asked to have judged, to and from the flags of the command line and of pytest."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from specparity.engine.errors import insist
from specparity.engine.settings import BACKENDS, DEVICES, DTYPES
from specparity.harness.core.keys import json_without_keys

LEVELS = ("trace", "probe", "outputs")
PYTEST_PREFIX = "specparity-"
OF_THE_ENGINE = ("device", "dtype", "backend", "attention", "faults", "observe")
OF_ITS_MODELS = ("model", "draft")
"""These two groups say which reference engine runs a scenario."""
OF_SERVERS = (
    *("engine", "baseline", "candidate", "candidate_args", "config", "recording", "prompts", "precision"),
    *("assume_speculation", "allow_flush", "timeout", "logs", "oracle"),
)
"""These say which other engine does."""
_CREDENTIALS = re.compile(r"(?:(?<=://)|^(?!\w+://)).*@|[?#].*", re.DOTALL)


def _flag(text: str, metavar: str | None = None, **argparse_keywords: object) -> dict[str, object]:
    """Each field is a flag of `specparity run` and a `--specparity-` option of pytest."""
    return {"help": text, **({"metavar": metavar} if metavar else {}), **argparse_keywords}


@dataclass(frozen=True)
class Options:
    device: str = field(default="cpu", metadata=_flag("where the engine computes", choices=DEVICES))
    dtype: str | None = field(default=None, metadata=_flag("the reference engine's number format", choices=DTYPES))
    backend: str | None = field(default=None, metadata=_flag("the reference engine's kernels", choices=BACKENDS))
    attention: str | None = field(default=None, metadata=_flag("your own attention kernel", "MODULE:FUNCTION"))
    full: bool = field(default=False, metadata=_flag("the whole matrix, not the default selection"))
    seed: int = field(default=0, metadata=_flag("which of the text prompts a run starts from", "N", type=int))
    model: str | None = field(default=None, metadata=_flag("a checkpoint: a folder or a Hugging Face name", "NAME"))
    draft: str | None = field(default=None, metadata=_flag("the drafter's checkpoint", "NAME"))
    engine: str | None = field(default=None, metadata=_flag("such as vllm, sglang, llamacpp or openai", "NAME"))
    """None is the reference engine."""
    baseline: str | None = field(default=None, metadata=_flag("the server without speculation", "URL"))
    candidate: str | None = field(default=None, metadata=_flag("the server to judge", "URL"))
    candidate_args: str | None = field(default=None, metadata=_flag("arguments that turn speculation on", "JSON"))
    config: Path | None = field(default=None, metadata=_flag("TOML that describes the servers", "FILE", type=Path))
    recording: Path | None = field(default=None, metadata=_flag("a recording as the baseline", "FILE", type=Path))
    prompts: Path | None = field(default=None, metadata=_flag("your own prompts", "FILE", type=Path))
    precision: str | None = field(default=None, metadata=_flag("a server's precision, where it does not say", "NAME"))
    assume_speculation: bool = field(default=False, metadata=_flag("trust that a server speculates without counts"))
    allow_flush: bool = field(default=False, metadata=_flag("allow flushing a server that was already running"))
    timeout: float = field(
        default=120.0,
        metadata=_flag("when a silent engine, or a run on several ranks, counts as hung", "SECONDS", type=float),
    )
    logs: Path | None = field(default=None, metadata=_flag("where started servers' logs are kept", "DIR", type=Path))
    faults: tuple[str, ...] = field(default=(), metadata=_flag("plant a fault in the engine; repeats", "NAME"))
    narrow: bool = field(default=False, metadata=_flag("find the fewest features and requests that still fail"))
    narrow_to: Path | None = field(default=None, metadata=_flag("narrow, and save a replay file", "DIR", type=Path))
    observe: str = field(default="trace", metadata=_flag("how much of the engine the checks see", choices=LEVELS))
    oracle: bool = field(default=False, metadata=_flag("hold a server to the oracle on --model and --draft"))
    quick: bool = field(default=False, metadata=_flag("leave out a server's long and loaded cases"))

    def __post_init__(self) -> None:
        insist(0 < self.timeout < math.inf, f"--timeout {self.timeout} is not a positive number of seconds")
        insist(0 <= self.seed < 1 << 32, f"--seed {self.seed} is not a whole number from 0 to {(1 << 32) - 1}")
        insist(not (self.quick and self.full), "--quick and --full exclude each other")
        for flag, given in {"--backend": self.backend, "--attention": self.attention}.items():
            insist(not (given and self.outside), f"{flag} is for the reference engine only")

    @property
    def narrows(self) -> bool:
        return self.narrow or self.narrow_to is not None

    @property
    def from_outside(self) -> bool:
        """The checks see only what a server reports, or a probe in one."""
        return self.outside or self.observe != "trace"

    @property
    def outside(self) -> bool:
        """Whether an engine other than the reference engine is judged. Any of these options names one."""
        named = (self.engine, self.config, self.baseline, self.candidate, self.candidate_args, self.recording)
        return any(value is not None for value in named)


def _flag_name(name: str, prefix: str) -> str:
    return "--" + prefix + ("fault" if name == "faults" else name.replace("_", "-"))


def _dest(name: str, prefix: str) -> str:
    return prefix.replace("-", "_") + name


def add_flags(add_argument: Callable[..., object], prefix: str = "", only: Collection[str] | None = None) -> None:
    for option in fields(Options):
        if only is not None and option.name not in only:
            continue
        action = {bool: "store_true", tuple: "append"}.get(type(option.default), "store")
        dest = _dest(option.name, prefix)
        add_argument(_flag_name(option.name, prefix), dest=dest, action=action, default=None, **option.metadata)


def options_from(args: Namespace, prefix: str = "") -> Options:
    """An option that the command has no flag for keeps its default."""
    given = {option.name: getattr(args, _dest(option.name, prefix), None) for option in fields(Options)}
    given["faults"] = tuple(given["faults"] or ())
    return Options(**{name: value for name, value in given.items() if value is not None})


def as_flags(options: Options, prefix: str = "") -> tuple[str, ...]:
    """One word for each value that is not at its default."""
    flags = []
    for option in fields(Options):
        value, flag = getattr(options, option.name), _flag_name(option.name, prefix)
        if value != option.default:
            values = value if isinstance(value, tuple) else (value,)
            flags += [flag if one is True else f"{flag}={one}" for one in values]
    return tuple(flags)


def as_pytest_flags(options: Options) -> tuple[str, ...]:
    """Paths are absolute, since a worker behind a gateway starts in another folder."""
    paths = {name: value.absolute() for name, value in vars(options).items() if isinstance(value, Path)}
    return as_flags(replace(options, **paths), PYTEST_PREFIX)  # type: ignore[arg-type]


def as_public_flags(options: Options) -> tuple[str, ...]:
    """For reports: what decides the verdicts, without the parts of a URL or of the arguments that may hold a key."""
    baseline, candidate = (url and _CREDENTIALS.sub("", url) for url in (options.baseline, options.candidate))
    args = options.candidate_args and json_without_keys(options.candidate_args)
    return as_flags(replace(options, baseline=baseline, candidate=candidate, candidate_args=args, logs=None))
