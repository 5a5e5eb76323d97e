"""Everything about an outside run, from the command line and the TOML file. The command line wins."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.clients.client import Connection
from specparity.harness.core.checkpoints import FAMILIES, FAMILY_TARGET, MODELS, SERVED_TARGET
from specparity.harness.core.files import read_toml
from specparity.harness.core.options import Options
from specparity.harness.core.tolerance import precision_named
from specparity.harness.core.validation import check_schema, validated
from specparity.harness.drivers.served.command import PORT, Command, as_words

SCHEMA = 1
KEY_VARIABLE = "SPECPARITY_API_KEY"
COMMON_ENGINE = "openai"
"""The client for two URLs and no --engine, since nearly every server has this interface."""
START_TIMEOUT = 900.0
DAY = 86400
_AS_IN_THE_FILE = ("in_turn", "start_timeout", "new_tokens", "prompt_count", "bundled", "only_required", "servers")
_AS_TYPED = {"command", "flags", "env"}


@dataclass(frozen=True)
class EndpointConfig:
    connection: Connection
    command: Command | None = None
    own_model: bool = False
    """Whether the endpoint's table names a model."""

    @property
    def given(self) -> bool:
        return self.connection.url is not None or bool(self.connection.args) or self.own_model


@dataclass(frozen=True)
class ServersConfig:
    engine: str
    baseline: EndpointConfig
    candidate: EndpointConfig
    settings: Settings
    options: Options
    """The command line's options, with what the file adds to them."""
    in_turn: bool = False
    """Only one server fits in memory, so the baseline and the candidate never run together."""
    start_timeout: float = START_TIMEOUT
    new_tokens: int | None = None
    prompt_count: int | None = None
    bundled: bool = False
    """The candidate serves the bundled models, and the oracle scores it."""
    require: tuple[str, ...] = ()
    only_required: bool = False
    """Without selectors, run only the cases of `require`."""
    waivers: Path | None = None
    family: Path | None = None
    """Under `bundled`: the folder of a family's models, which take the place of the bundled ones."""
    probe: bool = False
    """The candidate's trace is asked for, and a server that we start gets its client's probe."""
    servers: int = 1
    """How many servers of the bundled models may be up at once."""

    @property
    def by_oracle(self) -> bool:
        return self.bundled or self.options.oracle

    @property
    def axes(self) -> frozenset[str]:
        """The fields of `Settings` that the candidate's command can set."""
        return self.candidate.command.axes if self.candidate.command else frozenset()

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The variables whose values no log may hold. Each server inherits the API keys of both."""
        return KEY_VARIABLE, *(str(side.connection.key_variable) for side in (self.baseline, self.candidate))


@dataclass(frozen=True)
class _EndpointTable:
    """`[baseline]` or `[candidate]`. A command and each flag are text or a list of words."""

    url: str | None = None
    model: str | None = None
    key_variable: str | None = None
    command: Any = None
    health: str | None = None
    trace: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class _File:
    schema: int = SCHEMA
    engine: str | None = None
    model: str | None = None
    draft: str | None = None
    precision: str | None = None
    dtype: str | None = None
    prompts: str | None = None
    recording: str | None = None
    logs: str | None = None
    waivers: str | None = None
    adapters: tuple[Any, ...] = ()
    require: tuple[Any, ...] = ()
    only_required: bool = False
    bundled: bool = False
    family: str | None = None
    oracle: bool = False
    probe: bool = False
    servers: int = 1
    in_turn: bool = False
    timeout: float | None = None
    start_timeout: float = START_TIMEOUT
    new_tokens: int | None = None
    prompt_count: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    baseline: _EndpointTable = _EndpointTable()
    candidate: _EndpointTable = _EndpointTable()

    def __post_init__(self) -> None:
        limits = {"timeout": DAY, "start_timeout": DAY, "new_tokens": 1 << 16, "prompt_count": 256, "servers": 64}
        for name, most in limits.items():
            value = getattr(self, name)
            insist(value is None or 0 < value <= most, f"{name} must be above 0 and at most {most}")
        insist(self.require or not self.only_required, "only_required needs selectors in require")
        insist(self.family in (None, *FAMILIES), f"family must be one of {', '.join(FAMILIES)}")
        insist(self.bundled or not self.family, "family needs bundled = true")


def load_config(options: Options) -> ServersConfig:
    insist(not options.faults, "faults can be planted in the reference engine only")
    if options.config is None:
        return _config(options, _File(), {}, Path.cwd())
    values = read_toml(options.config)
    try:
        check_schema(values, SCHEMA)
        return _config(options, validated(_File, values), values, options.config.absolute().parent)
    except InputError as error:
        raise InputError(f"{options.config}: {error}") from error


def _config(options: Options, file: _File, values: dict[str, Any], folder: Path) -> ServersConfig:
    options = _merged(options, file, folder)
    if options.engine is None and options.baseline and options.candidate:
        options = replace(options, engine=COMMON_ENGINE)
    if options.engine is None:
        raise InputError("name the engine, as in --engine llamacpp or, in a file, engine = 'llamacpp'")
    shared = Connection(
        model=str(folder / FAMILY_TARGET if file.family else MODELS / SERVED_TARGET) if file.bundled else options.model,
        adapters=tuple(_local(name, folder) for name in as_words(values.get("adapters", []), "adapters")),
        device=options.device,
        dtype=options.dtype,
        timeout=options.timeout,
        may_flush=options.allow_flush,
    )
    connections = (
        replace(shared, role="baseline", url=options.baseline),
        replace(shared, url=options.candidate, args=_json_object(options.candidate_args)),
    )
    baseline, candidate = (
        _endpoint(one, getattr(file, one.role), values.get(one.role, {}), folder) for one in connections
    )
    settings: Any = {"drafter": "draft_model", "device": options.device, "dtype": options.dtype or "float32"}
    config = ServersConfig(
        options.engine,
        baseline,
        candidate,
        validated(Settings, settings | file.settings, "settings") if file.settings else Settings(**settings),
        options,
        **{name: getattr(file, name) for name in _AS_IN_THE_FILE},
        require=as_words(values.get("require", []), "require"),
        waivers=folder / os.path.expanduser(file.waivers) if file.waivers else None,
        family=folder if file.family else None,
        probe=options.observe == "probe" or (options.observe == "trace" and bool(file.probe or file.candidate.trace)),
    )
    own = (baseline.given, options.model, options.prompts, options.recording, config.new_tokens)
    insist(not (config.bundled and any(own)), "bundled = true takes no baseline, model, prompts or recording")
    insist(not (options.oracle and (baseline.given or options.recording)), "--oracle takes no baseline or recording")
    insist(options.model or config.bundled or not options.oracle, "--oracle needs --model, the server's checkpoint")
    insist(options.oracle or not options.draft, "--draft is for the oracle: add --oracle to hold a server to it")
    insist(
        config.by_oracle or not config.probe, "a probe's trace is held to the oracle: use bundled = true or --oracle"
    )
    insist(config.bundled or config.servers == 1, "servers above 1 needs bundled = true")
    insist(config.settings.attention is None, "settings.attention is for the reference engine only")
    commands = baseline.command and candidate.command
    insist(commands or not config.in_turn, "in_turn needs a command for both the baseline and the candidate")
    return config


def _merged(options: Options, file: _File, folder: Path) -> Options:
    """The file fills the options that the command line left at their default."""
    found: dict[str, Any] = {
        name: getattr(file, name) for name in ("engine", "precision", "dtype", "timeout", "oracle")
    }
    found |= {name: _local(value, folder) for name in ("model", "draft") if (value := getattr(file, name))}
    paths = {name: getattr(file, name) for name in ("prompts", "recording", "logs")}
    found |= {name: folder / os.path.expanduser(path) for name, path in paths.items() if path}
    unset = {name for name in found if getattr(options, name) == getattr(Options, name)}
    options = replace(options, **{name: found[name] for name in unset if found[name] is not None})
    return options if options.precision is None else replace(options, precision=precision_named(options.precision))


def _endpoint(connection: Connection, table: _EndpointTable, values: dict[str, Any], folder: Path) -> EndpointConfig:
    """One endpoint's configuration. Its arguments and command come from the raw TOML `values`, to stay as typed."""
    role, url = connection.role, table.url
    own_key = f"SPECPARITY_{role.upper()}_API_KEY"
    key_variable = table.key_variable or (own_key if own_key in os.environ else KEY_VARIABLE)
    # Messages repeat the name, and some keys look like one.
    is_name = key_variable.isidentifier() and (key_variable.isupper() or key_variable in os.environ)
    insist(is_name, f"{role}.key_variable must name an environment variable, not hold the key")
    model = _local(table.model, folder) if table.model else connection.model
    trace = folder / os.path.expanduser(table.trace) if table.trace else None
    args = json.loads(json.dumps(values.get("args", {}), default=str)) | dict(connection.args)
    connection = replace(connection, model=model, args=args, key_variable=key_variable, trace=trace)
    command = _command(replace(table, **{key: values[key] for key in values.keys() & _AS_TYPED}), folder, role)
    if command is None or connection.url is not None:
        return EndpointConfig(replace(connection, url=connection.url or url), own_model=bool(table.model))
    told = any(PORT in text for text in (*command.words, *command.env.values()))
    insist(url or told, f"{role}.command needs {PORT} in it, or else {role}.url")
    insist(told or PORT not in str(url), f"{role}.url holds {PORT}, but {role}.command does not")
    connection = replace(connection, url=url or f"http://127.0.0.1:{PORT}", may_flush=True)
    return EndpointConfig(connection, command, bool(table.model))


def _command(table: _EndpointTable, folder: Path, role: str) -> Command | None:
    if table.command is None:
        insist(not (table.flags or table.env or table.health), f"{role} has flags, env or health, and no command")
        return None
    words = as_words(table.command, f"{role}.command")
    insist(words, f"{role}.command is empty")
    if assigned := re.match(r"(\w+)=", words[0]):
        raise InputError(f"{role}.command is not run by a shell, so put {assigned[1]} into {role}.env")
    flags = {
        name: {value: as_words(added, f"{role}.flags.{name}.{value}") for value, added in by_value.items()}
        for name, by_value in table.flags.items()
    }
    return Command(words, folder, flags, {name: str(value) for name, value in table.env.items()}, table.health)


def _local(name: str, folder: Path) -> str:
    """A folder beside the file, or else a name for the engine to look up."""
    path = folder / os.path.expanduser(name)
    return str(path) if os.path.exists(path) else name


def _json_object(text: str | None) -> dict[str, Any]:
    example = """'{"prompt_lookup_num_tokens": 4}'"""
    try:
        value = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--candidate-args is not JSON such as {example}: {error}") from error
    insist(isinstance(value, dict), f"--candidate-args must be a JSON object, such as {example}")
    return dict(value)
