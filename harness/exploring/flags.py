"""The flags of `run` that also apply to one trial."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

from specparity.harness.flags import add_flags, options_from
from specparity.harness.options import Options

ENGINE = ("device", "dtype", "backend", "attention", "faults")
MODELS = ("model", "draft")


def add_some_flags(parser: ArgumentParser, names: tuple[str, ...]) -> None:
    def add(flag: str, dest: str, **keywords: Any) -> None:
        if dest in names:
            parser.add_argument(flag, dest=dest, **keywords)

    add_flags(add)


def some_options(args: Namespace) -> Options:
    return options_from(Namespace(**{field.name: getattr(args, field.name, None) for field in fields(Options)}))
