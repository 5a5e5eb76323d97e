"""The `specparity` command. Each module of `commands` is one subcommand."""

import argparse
import ast
import contextlib
import importlib
import io
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from specparity.engine.errors import InputError
from specparity.harness import commands
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import EngineError, NotExercised, Status
from specparity.harness.reports.folder import held, named_folder

_WRITE_A_REPORT = ("run", "replay", "merge")
_WRITE_ONE_FILE = {"acceptance": "acceptance.json", "faults": "faults.json"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: -"):  # The value of a mistyped flag may hold a key.
            message = "unrecognized arguments: " + " ".join(re.findall(r"(?<= )--?[\w-]+", message))
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _overview(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="specparity", description="Judges the correctness of speculative decoding.")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in names:
        # Read, not imported, so that the overview stays quick whatever a command needs.
        source = Path(str(find_spec(f"{commands.__name__}.{name}").origin)).read_bytes()  # type: ignore[union-attr]
        subparsers.add_parser(name, help=ast.get_docstring(ast.parse(source)))
    return parser


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Parses flags and selectors in any order. Words after `--` are selectors, even if they look like flags."""
    for word in takewhile(lambda word: word != "--", words):
        # argparse takes an unknown flag for a selector if its value holds a space, as JSON does.
        if (flag := re.match(r"(--[\w-]+)=", word)) and flag[1] not in parser._option_string_actions:
            parser.error(f"unrecognized arguments: {flag[1]}")
    if "--" not in words:
        return parser.parse_intermixed_args(words)
    if parser.get_default("selectors") is None:
        return parser.parse_args(words)
    cut = words.index("--")
    args = parser.parse_intermixed_args(words[:cut])
    args.selectors = [*args.selectors, *words[cut + 1 :]]
    return args


def _outdate(command: str, folder: Path, others: Sequence[str], problem: str) -> None:
    """Marks an earlier result in the folder as stale after bad input, unless that result is the command's input."""
    from specparity.harness.reports import store

    inputs = {os.path.realpath(word) for word in named_folder(others, "--previous")[1]}
    file = folder / _WRITE_ONE_FILE.get(command, store.FILE_NAME)
    if command in _WRITE_ONE_FILE and os.path.realpath(file) not in inputs:
        file.unlink(missing_ok=True)
    is_merged = command == "merge" and inputs & {os.path.realpath(folder), os.path.realpath(file)}
    if command in _WRITE_A_REPORT and not is_merged:
        store.outdate(folder, problem)


@contextlib.contextmanager
def _reporting(command: str, words: Sequence[str]) -> Iterator[None]:
    """Holds the folder of `--report` while the command runs."""
    folder, others = named_folder(words, "--report")
    if folder is None or command not in (*_WRITE_A_REPORT, *_WRITE_ONE_FILE):
        yield
        return
    with held(folder):
        try:
            yield
        except InputError as error:
            with contextlib.suppress(InputError, OSError):  # The first error is the one to show.
                _outdate(command, folder, others, str(error))
            raise


def _dispatch(argv: Sequence[str]) -> int:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    if argv and argv[0] in names:
        command = importlib.import_module(f"{commands.__name__}.{argv[0]}")
        parser = _Parser(prog=f"specparity {argv[0]}", description=command.__doc__, allow_abbrev=False)
        command.add_arguments(parser)
        try:
            args = _parse(parser, argv[1:])
        except InputError:
            with _reporting(argv[0], argv[1:]):
                raise
        with _reporting(argv[0], argv[1:]):
            return int(command.main(args))
    overview = _overview(names)
    if overview.parse_args(argv).version:
        print("specparity", importlib.import_module("importlib.metadata").version("specparity"))
        return Status.OK
    overview.print_help(sys.stderr)
    return Status.BAD_INPUT


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Model output, in a locale that is not UTF-8.
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except InputError as error:
        print(f"specparity: {one_line(str(error))}", file=sys.stderr)
        return Status.BAD_INPUT
    except (EngineError, NotExercised) as error:  # Inside a case it is that case's verdict.
        print(f"specparity: {one_line(str(error))}", file=sys.stderr)
        return Status.UNDECIDED
    except KeyboardInterrupt:
        print("specparity: interrupted", file=sys.stderr)
        return Status.UNDECIDED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return Status.UNDECIDED
    return status


if __name__ == "__main__":
    sys.exit(main())
