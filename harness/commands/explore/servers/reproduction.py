"""A folder that shows a finding without specparity: the servers' commands, the requests, and a report to file."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.engine.scenario import Abort, Submit, Upkeep, Wait
from specparity.engine.settings import Settings
from specparity.harness.clients.queries import Query
from specparity.harness.core.files import write_whole
from specparity.harness.core.keys import keys_in
from specparity.harness.core.verdicts import Failure
from specparity.harness.drivers.served.command import PORT, Command, Words
from specparity.harness.drivers.served.config import ServersConfig
from specparity.harness.judging.narrowing import Narrowed
from specparity.harness.judging.server_narrowing import cause
from specparity.harness.judging.server_player import ServerPlayer
from specparity.harness.judging.trial import Trial

_URL = re.compile(r"^curl -s ('?)https?://[^/ ]+")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_KEY = re.compile(r"(keys?|secret|passw(or)?d|credentials?|[_-]token)$", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_SENDER = """#!/bin/sh
# usage: sh requests.sh [URL]
# Each answer is printed after its name. A second run on one server may hit the first one's cache.
URL=${1:-http://127.0.0.1:8000}
answers=$(mktemp -d)
"""
_PRINTER = r"""wait
for file in "$answers"/*; do printf '%s: %s\n' "${file##*/}" "$(cat "$file")"; done
rm -r "$answers"
"""


def _word(word: str, secrets: Iterable[str]) -> str:
    """Quoted, but for the port, the home folder and the variables that were set. A secret becomes a variable."""
    word = _PASSWORD.sub("\0SECRET\0", word.replace(PORT, "\0PORT\0"))
    for secret in secrets:
        word = re.sub(rf"(?<![\w\0]){re.escape(secret)}(?![\w\0])", "\0SECRET\0", word)
    word = _VARIABLE.sub(lambda one: f"\0{name}\0" if (name := one[1] or one[2]) in os.environ else one[0], word)
    parts = re.sub("^~(?=/|$)", "\0HOME\0", word).split("\0")
    return "".join(f'"${{{part}:?}}"' if n % 2 else part and shlex.quote(part) for n, part in enumerate(parts)) or "''"


def _secrets(words: Words, env: Mapping[str, str], variables: Words) -> list[str]:
    """The API keys, and whatever follows a flag or a variable that is named like a key, also inside `sh -c`."""
    found, named = [os.environ.get(name, "").strip() for name in variables], False
    text = " ".join((*words, *(f"-{name}={value}" for name, value in env.items())))
    for word in (part.strip("'\"") for part in text.split()):
        if word.startswith("-"):
            flag, _, word = word.partition("=")
            named = bool(_KEY.search(flag))
        found += [word] if named and not _VARIABLE.fullmatch(word) else keys_in(word)
    return sorted(filter(None, found), key=len, reverse=True)


def _server(command: Command, config: ServersConfig, settings: Settings, port: int) -> str:
    words = command.render(settings)
    folder = '"$(dirname "$0")"' if config.bundled else shlex.quote(str(command.folder))
    quoted = partial(_word, secrets=_secrets(words, command.env, config.key_variables))
    env = (f"export {name}={quoted(value)}" for name, value in command.env.items() if name.isidentifier())
    lines = ("#!/bin/sh", f"PORT=${{1:-{port}}}", f"cd {folder} || exit", *env, " ".join(["exec", *map(quoted, words)]))
    return "\n".join(lines) + "\n"


def _requests(trial: Trial, commands: Mapping[str | Query, str]) -> Iterator[str]:
    aborted = {event.request_id for event in trial.scenario.events if isinstance(event, Abort)}

    def sent(key: str | Query, name: str) -> str:
        if key not in commands:
            return f"# {name} was not sent, or its client gives no command."
        command, ending = _URL.sub(r'curl -s "$URL"\1', commands[key]), " | head -n 4" if key in aborted else ""
        return f'{command}{ending} > "$answers"/{name} &'

    for event in trial.scenario.events:
        match event:
            case Submit(request):
                yield sent(request.id, re.sub(r"\W", "_", request.id))
            case Wait(None):
                yield "wait"
            case Wait(seconds=seconds) if seconds:
                yield f"sleep {seconds}"
            case Upkeep(kind):
                yield f"printf 'Make the server {kind}, and press Enter. '; read -r _"
    yield from (sent(query, f"query{number}") for number, query in enumerate(trial.queries))


def _block(text: object) -> str:
    """Indented, so that no text of a model or a server can end the block. The commands are in the script."""
    return "\n".join(f"    {line}" for line in str(text).splitlines() if not line.startswith("  request:  "))


def _report(narrowed: Narrowed, player: ServerPlayer, scripts: list[str]) -> Iterator[str]:
    config, facts = player.pool.config, player.subject.environment()
    yield f"# {cause(narrowed.error)}"
    yield _block("\n".join(f"{name}: {facts[name]}" for name in ("engine", "model", "device", "precision")))
    yield f"It {narrowed.needs}."
    yield "## To see it"
    steps = [f"sh {name} &" for name in scripts] or ["# Start the server on port 8000."]
    steps += ["# Wait until it answers.", "sh requests.sh"]
    if "baseline.sh" in scripts:
        steps.append("sh requests.sh http://127.0.0.1:8001")
    yield _block("\n".join(steps))
    yield "## Expected and actual"
    source = "a plain PyTorch pass over the same weights" if config.by_oracle else "the server without speculation"
    yield f"What is expected comes from {source}. Positions count from 0 and include the prompt."
    yield _block("\n".join((str(narrowed.error), *getattr(narrowed.error, "__notes__", ()))))
    if config.probe and isinstance(narrowed.error, Failure):
        if (outside := player.seen_without_the_probe(narrowed.trial)) is None:
            yield "A plugin in the server's worker watched that run. In another, the answers alone looked right."
        elif outside.title != narrowed.error.finding.title:
            yield "A plugin in the server's worker saw that. The answers show it too:"
            yield _block(outside)


def write_reproduction(
    folder: Path, narrowed: Narrowed, commands: Mapping[str | Query, str], player: ServerPlayer
) -> Path:
    config, settings = player.pool.config, narrowed.trial.settings
    sides = {"serve.sh": (config.candidate.command, 8000), "baseline.sh": (config.baseline.command, 8001)}
    files = {name: _server(command, config, settings, port) for name, (command, port) in sides.items() if command}
    files["README.md"] = "\n\n".join(_report(narrowed, player, list(files))) + "\n"
    files["requests.sh"] = _SENDER + "".join(f"{line}\n" for line in _requests(narrowed.trial, commands)) + _PRINTER
    try:
        folder.mkdir(exist_ok=True)
        for name, text in files.items():
            write_whole(folder / name, text)
        if config.bundled and (command := config.candidate.command):  # The tiny models that it names go with it.
            for name in set(re.findall(r"(?<![\w/.])\w[\w/-]*", " ".join(command.render(settings)))):
                if any((command.folder / name).glob("*config.json")):
                    shutil.copytree(command.folder / name, folder / name, dirs_exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write a reproduction to {folder}: {error}") from error
    return folder
