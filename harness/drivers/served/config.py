"""Everything about an outside run, from the command line and the TOML file. The command line wins."""

import json
import os
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.clients.client import Connection
from specparity.harness.core.files import read_toml
from specparity.harness.core.options import Options
from specparity.harness.core.table import Table
from specparity.harness.core.tolerance import precision_named
from specparity.harness.drivers.served.command import PORT, Command

SCHEMA = 1
KEY_VARIABLE = "SPECPARITY_API_KEY"
COMMON_ENGINE = "openai"
"""For two URLs and no --engine: the interface that all servers have."""
START_TIMEOUT = 900.0
DAY = 86400


@dataclass(frozen=True)
class EndpointConfig:
    connection: Connection
    command: Command | None = None
    own_model: bool = False
    """The side's table names a model."""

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
    """With what the file adds to them."""
    in_turn: bool = False
    """There is room for one server only."""
    start_timeout: float = START_TIMEOUT
    new_tokens: int | None = None
    prompt_count: int | None = None
    bundled: bool = False
    """The candidate serves the bundled models, and the oracle is its baseline."""
    require: tuple[str, ...] = ()
    only_required: bool = False
    """Where no selector is given."""
    waivers: Path | None = None

    @property
    def key_variables(self) -> tuple[str, ...]:
        """A server inherits the whole environment, with the keys of both sides."""
        return KEY_VARIABLE, *(str(side.connection.key_variable) for side in (self.baseline, self.candidate))


def load_config(options: Options) -> ServersConfig:
    insist(options.draft is None, "--draft is for the reference engine; an outside engine has its own drafter")
    insist(not options.faults, "faults can be planted in the reference engine only")
    if options.config is None:
        return _config(options, Table({}), Path.cwd())
    values = read_toml(options.config)
    try:
        return _config(options, Table(values), options.config.absolute().parent)
    except InputError as error:
        raise InputError(f"{options.config}: {error}") from error


def _config(options: Options, table: Table, folder: Path) -> ServersConfig:
    schema = table.get("schema", int)
    insist(schema in (None, SCHEMA), f"schema {schema} is not known; this release reads schema {SCHEMA}")
    options = _merged(options, table, folder)
    if options.engine is None and options.baseline and options.candidate:
        options = replace(options, engine=COMMON_ENGINE)
    if options.engine is None:
        raise InputError("name the engine, as in --engine llamacpp or, in a file, engine = 'llamacpp'")
    shared = Connection(
        model=options.model,
        adapters=tuple(_local(name, folder) for name in table.texts("adapters")),
        device=options.device,
        dtype=options.dtype,
        timeout=options.timeout,
        may_flush=options.allow_flush,
    )
    baseline = replace(shared, role="baseline", url=options.baseline)
    candidate = replace(shared, url=options.candidate, args=_json_object(options.candidate_args))
    config = ServersConfig(
        options.engine,
        _side(baseline, table.table("baseline"), folder),
        _side(candidate, table.table("candidate"), folder),
        _settings(options, table.table("settings")),
        options,
        bool(table.get("in_turn", bool)),
        table.positive("start_timeout", float, DAY) or START_TIMEOUT,
        table.positive("new_tokens", int, 1 << 16),
        table.positive("prompt_count", int, 256),
        bool(table.get("bundled", bool)),
        table.texts("require"),
        bool(table.get("only_required", bool)),
        folder / os.path.expanduser(waivers) if (waivers := table.get("waivers", str)) else None,
    )
    table.finish()
    own = (config.baseline.given, options.model, options.prompts, options.recording, config.new_tokens)
    insist(not (config.bundled and any(own)), "bundled = true takes no baseline, model, prompts or recording")
    insist(config.require or not config.only_required, "only_required needs selectors in require")
    commands = config.baseline.command and config.candidate.command
    insist(commands or not config.in_turn, "in_turn needs a command for both the baseline and the candidate")
    return config


def _merged(options: Options, table: Table, folder: Path) -> Options:
    found: dict[str, Any] = {name: table.get(name, str) for name in ("engine", "precision", "dtype")}
    if model := table.get("model", str):
        found["model"] = _local(model, folder)
    for name in ("prompts", "recording", "logs"):
        if path := table.get(name, str):
            found[name] = folder / os.path.expanduser(path)
    found["timeout"] = table.positive("timeout", float, DAY)
    unset = {name for name in found if getattr(options, name) == getattr(Options, name)}
    options = replace(options, **{name: found[name] for name in unset if found[name] is not None})
    return options if options.precision is None else replace(options, precision=precision_named(options.precision))


def _side(connection: Connection, table: Table, folder: Path) -> EndpointConfig:
    role = connection.role
    own_key = f"SPECPARITY_{role.upper()}_API_KEY"
    key_variable = table.get("key_variable", str) or (own_key if own_key in os.environ else KEY_VARIABLE)
    # Messages repeat the name, and some keys look like one.
    is_name = key_variable.isidentifier() and (key_variable.isupper() or key_variable in os.environ)
    insist(is_name, f"{role}.key_variable must name an environment variable, not hold the key")
    url, model, command = table.get("url", str), table.get("model", str), _command(table, folder, role)
    connection = replace(
        connection,
        model=_local(model, folder) if model else connection.model,
        args={**table.table("args").values, **connection.args},
        key_variable=key_variable,
    )
    table.finish()
    try:
        json.dumps(connection.args)
    except TypeError as error:
        raise InputError(f"{role}.args holds a date or a time, which JSON lacks; put it in quotes") from error
    if command is None or connection.url is not None:
        return EndpointConfig(replace(connection, url=connection.url or url), own_model=bool(model))
    told = any(PORT in text for text in (*command.words, *command.env.values()))
    insist(url or told, f"{role}.command needs {PORT} in it, or else {role}.url")
    insist(told or PORT not in str(url), f"{role}.url holds {PORT}, but {role}.command does not")
    return EndpointConfig(
        replace(connection, url=url or f"http://127.0.0.1:{PORT}", may_flush=True), command, bool(model)
    )


def _command(table: Table, folder: Path, role: str) -> Command | None:
    words, flags, health = table.words("command"), table.table("flags"), table.get("health", str)
    env = {name: str(value) for name, value in table.table("env").values.items()}
    if "command" not in table.values:
        insist(not (flags.values or env or health), f"{role} has flags, env or health, and no command")
        return None
    insist(words, f"{role}.command is empty")
    if assigned := re.match(r"(\w+)=", words[0]):
        raise InputError(f"{role}.command is not run by a shell, so put {assigned[1]} into {role}.env")
    tables = {name: flags.table(name) for name in flags.values}
    by_value = {name: {value: each.words(value) for value in each.values} for name, each in tables.items()}
    return Command(words, folder, by_value, env, health)


def _settings(options: Options, table: Table) -> Settings:
    kinds: dict[str, type] = dict.fromkeys(("num_draft_tokens", "chunk_size", "max_model_len", "max_total_tokens"), int)
    kinds |= {each.name: type(each.default) for each in fields(Settings) if isinstance(each.default, str | int | float)}
    given: dict[str, Any] = {name: table.get(name, kind) for name, kind in kinds.items()}
    table.finish()
    defaults: dict[str, Any] = {"drafter": "draft_model", "device": options.device, "dtype": options.dtype or "float32"}
    return Settings(**defaults | {name: value for name, value in given.items() if value is not None})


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
