"""A trial is settings and a scenario, which is all that it takes to show a failure again. A replay file stores one."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Request
from specparity.engine.scenario import (
    Abort,
    Evict,
    LoadAdapter,
    Scenario,
    ScenarioEvent,
    Submit,
    UnloadAdapter,
    Upkeep,
    Wait,
)
from specparity.engine.settings import Settings
from specparity.harness.checks.asserts.same import assert_same_speculation
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.clients.queries import Query
from specparity.harness.core.case_id import BUNDLED_SUITES
from specparity.harness.core.files import read_text, write_whole
from specparity.harness.core.options import OF_ITS_MODELS, OF_SERVERS, OF_THE_ENGINE, Options, as_public_flags
from specparity.harness.core.validation import check_schema, unvalidated, validated, without_defaults
from specparity.harness.core.verdicts import NotExercised
from specparity.harness.prompts import Chat

Play = Callable[[Settings, Scenario], JudgedRun]
"""Runs a scenario and holds it to every check."""
SCHEMA = 1
KIND = "specparity replay"
MOST_BYTES = 1 << 22
MOST_EVENTS = 4096
MOST_PLAYS = 64
MOST_TOKENS = 1 << 18
"""A replay file's limit for the tokens of all requests, of a pool and of a batch, and for the steps of a wait."""


@dataclass(frozen=True)
class Trial:
    settings: Settings
    scenario: Scenario
    queries: tuple[Query, ...] = ()
    """On a server with a baseline, these are asked together after the scenario."""
    cause: str = field(default="", compare=False)
    """On a server: how it failed when it was saved."""
    plays: int = field(default=1, compare=False)
    """How often to play it before it counts as mended. 0 for a failure that it cannot show by itself."""

    def examine(self, play: Play) -> JudgedRun:
        run = play(self.settings, self.scenario)
        compare_with_bare(run, play)
        return run


def compare_with_bare(run: JudgedRun, play: Play) -> None:
    """Compares with `as_bare` settings what the oracle leaves open: seeded samples, and the last bits of logits."""
    seeded = any(story.repeatable and not story.request.sampling.greedy for story in run.stories.values())
    if run.tolerance.between_settings == 0 or (seeded and run.tolerance.exact):
        bare = play(run.settings.as_bare(), run.played.scenario)
        with suppress(NotExercised):  # Aborts may have left nothing to compare.
            assert_same_speculation(run, bare)


@dataclass(frozen=True)
class _StoredEvent:
    """Exactly one of these is given."""

    submit: Request | None = None
    wait: Wait | None = None
    abort: Abort | None = None
    evict: Evict | None = None
    load_adapter: LoadAdapter | None = None
    unload_adapter: UnloadAdapter | None = None
    upkeep: Upkeep | None = None

    def __post_init__(self) -> None:
        insist(sum(one is not None for one in vars(self).values()) == 1, 'it must have one key, such as "submit"')

    @property
    def event(self) -> ScenarioEvent:
        return Submit(self.submit) if self.submit else next(filter(None, vars(self).values()))


@dataclass(frozen=True)
class _ReplayFile:
    kind: str
    schema: int
    events: tuple[_StoredEvent, ...]
    settings: Settings = field(default_factory=Settings)
    note: Any = ""
    queries: tuple[dict[str, Any], ...] = ()
    cause: str = ""
    plays: int = 1


def _stored(event: ScenarioEvent) -> str:
    name = re.sub("(?<=.)([A-Z])", r"_\1", type(event).__name__).lower()
    return json.dumps({name: without_defaults(event.request if isinstance(event, Submit) else event)})


def check_writable(folder: Path) -> None:
    """Refuses a folder that cannot be written, without making it, since it may stay empty."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    insist(writable, f"cannot write a replay file to {folder}: {nearest} is not a folder that can be written")


def save_trial(trial: Trial, note: str, folder: Path) -> Path:
    """Writes a replay file, named by a hash of the trial, so that one failure always gives the same file."""
    settings = json.dumps(without_defaults(replace(trial.settings, attention=None)))
    events = ",\n  ".join(map(_stored, trial.scenario.events))
    body = f' "settings": {settings},\n "events": [\n  {events}\n ]'
    if queries := ",\n  ".join(json.dumps(without_defaults(query)) for query in trial.queries):
        body += f',\n "queries": [\n  {queries}\n ]'
    path = folder / f"{hashlib.sha256(body.encode()).hexdigest()[:12]}.json"
    if trial.cause:
        body = f' "cause": {json.dumps(trial.cause)}, "plays": {trial.plays},\n{body}'
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, f'{{"kind": "{KIND}", "schema": {SCHEMA},\n "note": {json.dumps(note)},\n{body}}}\n')
    except OSError as error:
        raise InputError(f"cannot write a replay file to {folder}: {error.strerror}") from error
    return path


def _check_size(trial: Trial) -> None:
    settings, events = trial.settings, trial.scenario.events
    lengths = [len(request.prompt) + request.max_new_tokens for request in trial.scenario.requests]
    lengths += [query.n * query.max_new_tokens for query in trial.queries]
    insist(lengths, "it submits no request")
    seats = max(settings.max_num_seqs, *settings.capture_sizes)
    seat = (settings.max_model_len or max(lengths)) + settings.page_size + settings.shape.num_draft_tokens
    sizes = {
        "the requests' tokens": sum(lengths),
        "the tokens of a full batch": seats * seat,
        "max_total_tokens": settings.max_total_tokens or 0,
        "a wait's steps": max((event.steps or 0 for event in events if isinstance(event, Wait)), default=0),
    }
    for what, size in sizes.items():
        insist(size <= MOST_TOKENS, f"{what}: {size:,} is above the limit of {MOST_TOKENS:,}")


def _query(stored: dict[str, Any], place: str) -> Query:
    """A chat is read apart, so that an error in it names its own key."""
    if not isinstance(prompt := stored.get("prompt"), dict):
        return validated(Query, stored, place)
    return replace(validated(Query, stored | {"prompt": "-"}, place), prompt=validated(Chat, prompt, f"{place}.prompt"))


def _trial(stored: Any, bundled: bool) -> Trial:
    insist(isinstance(stored, dict) and stored.get("kind") == KIND, f'it is no replay file: its "kind" is not "{KIND}"')
    check_schema(stored, SCHEMA)
    file = unvalidated(_ReplayFile, stored) if bundled else validated(_ReplayFile, stored)
    insist(file.settings.attention is None, "a replay file may not name code to run; give --attention instead")
    count = len(file.events) + len(file.queries)
    insist(count <= MOST_EVENTS, f"{count:,} events are above the limit of {MOST_EVENTS:,}")
    queries = tuple(_query(one, f"queries[{number}]") for number, one in enumerate(file.queries))
    trial = Trial(file.settings, Scenario(tuple(one.event for one in file.events)), queries, file.cause, file.plays)
    insist(0 <= trial.plays <= MOST_PLAYS, f"plays must lie from 0 to {MOST_PLAYS}")
    _check_size(trial)
    return trial


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a JSON object that repeats a key, since one of the values would be lost in silence."""
    for name, count in Counter(name for name, _ in pairs).items():
        insist(count == 1, f"the key {name[:40]!r} stands {count} times in one object")
    return dict(pairs)


def load_trial(path: Path) -> Trial:
    text = read_text(path, MOST_BYTES)
    try:
        return _trial(
            json.loads(text, object_pairs_hook=_without_repeats), path.resolve().is_relative_to(BUNDLED_SUITES)
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg} (column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: a value is nested too deeply or has too many digits") from error


def find_replay_files(paths: Sequence[Path], may_be_empty: bool = False) -> list[Path]:
    """A folder stands for the JSON files in it, without the hidden ones that editors and archivers leave."""
    found = []
    for path in paths:
        files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".json"]
        insist(files or may_be_empty or not path.is_dir(), f"{path} holds no replay file (*.json)")
        found += files if path.is_dir() else [path]
    return list(dict.fromkeys(found))


def replay_command(path: Path, options: Options) -> str:
    """The command that replays a file on the same engine."""
    word = os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
    engine = Options(**{name: getattr(options, name) for name in (*OF_THE_ENGINE, *OF_ITS_MODELS, *OF_SERVERS)})
    return shlex.join(["specparity", "replay", word, *as_public_flags(engine)])
