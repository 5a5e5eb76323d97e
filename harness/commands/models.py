"""Write the tiny models as vLLM and SGLang load them, with configurations that judge those engines."""

import argparse
import shlex
from pathlib import Path

from specparity.harness.ready import write_ready
from specparity.harness.reports.plain import one_line
from specparity.harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")


def main(args: argparse.Namespace) -> int:
    configurations = write_ready(args.folder)
    print(one_line(f"Wrote the models to {args.folder}. With the engine on your PATH, run one of:"))
    for path in configurations:
        print(" ", one_line(f"specparity run --config {shlex.quote(str(path))}"))
    return Status.OK
