"""Install an engine for a CPU, and print the folder that holds its command."""

import argparse
import os
from pathlib import Path

from rigs.cpu.engines import ENGINES, launcher
from rigs.kit import DEFAULT_FOLDER, Kit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rigs.cpu", description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where engines are kept")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compilers at once")
    args = parser.parse_args()
    print(launcher(Kit(args.folder, args.jobs), ENGINES[args.engine]))


if __name__ == "__main__":
    main()
