"""The public surface of the installed specparity, as plain data.

Run as a program at a release, it prints the `surface.json` that later releases are held to.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import pkgutil
import re
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from specparity import harness
from specparity.engine import trace
from specparity.harness import cli, commands

ROOT = Path(harness.__file__).resolve().parents[1]
OTHER_PATHS = (
    "specparity.harness.adapters.client:Passes",
    "specparity.harness.prompts:Chat",
    "specparity.kernels.interface:Layout",
)


def _parameters(function):
    """Each as `name`, or `name=default`."""
    return [
        one.name if one.default is one.empty else f"{one.name}={re.sub(' at 0x[0-9a-f]+', '', repr(one.default))}"
        for one in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("specparity"))
    found = {name: getattr(kind, name) for base in own for name in vars(base) if not name.startswith("_")}
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    return {
        name: _parameters(value) if inspect.isroutine(value) else None if hasattr(value, "__get__") else repr(value)
        for name, value in found.items()
        if name not in fields
    }


def described(value):
    if isinstance(value, enum.EnumType):
        return {member.name: member.value for member in value}
    if dataclasses.is_dataclass(value):
        return {"fields": _parameters(value), "members": _members(value)}
    if inspect.isclass(value):
        return {"members": _members(value)}
    return _parameters(value) if inspect.isroutine(value) else repr(value)


def names():
    found = {f"specparity.harness:{name}": getattr(harness, name) for name in harness.__all__}
    records = {name: value for name, value in vars(trace).items() if dataclasses.is_dataclass(value)}
    found |= {f"specparity.engine.trace:{name}": value for name, value in records.items()}
    found |= {path: pkgutil.resolve_name(path) for path in OTHER_PATHS}
    return {path: described(value) for path, value in found.items()}


def flags():
    """For each command, its flags and positional arguments, with their choices."""
    found = {}
    for module in pkgutil.iter_modules(commands.__path__):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"{commands.__name__}.{module.name}").add_arguments(parser)
        found[module.name] = {
            flag: dict.fromkeys(action.choices or ())
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
    return found


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.main(args) == 0
    return out.getvalue().splitlines()


def case_ids(folder):
    """By the arguments of `specparity list`. The configurations are those of `folder`."""
    pair = "--engine llamacpp --baseline http://127.0.0.1:1 --candidate http://127.0.0.1:2"
    configs = [f"--config {path.name} all" for path in sorted(folder.glob("*.toml")) if "waivers" not in path.name]
    with contextlib.chdir(folder):
        selections = ("", "--full", "--model dense all", pair, *configs)
        return {words: dict.fromkeys(printed("list", *words.split())) for words in selections}


def fault_names():
    return dict.fromkeys(line.split()[0] for line in printed("faults", "--list") if not line.startswith(" "))


def texts(*folders):
    """The pieces of text in the code of these folders of the harness, without the docstrings."""
    for folder in folders:
        for path in sorted((ROOT / "harness").glob(folder)):
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
            yield from (node.value for node in constants if isinstance(node.value, str))


def surface(folder):
    points = distribution("specparity").entry_points
    return {
        "names": names(),
        "flags": flags(),
        "entry points": {f"{point.group} {point.name}": point.value for point in points},
        "faults": fault_names(),
        "cases": case_ids(folder),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        printed("models", scratch)
        print(json.dumps(surface(Path(scratch)), indent=0))
