"""Write the tiny models as vLLM and SGLang load them, with configurations that judge those engines."""

import argparse
import json
import shlex
import shutil
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import OWN_DRAFTER
from specparity.harness.clients.registry import find_client
from specparity.harness.core.checkpoints import MODELS, SERVED_ADAPTERS, SERVED_TARGET
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.drivers.served.probing import write_plugin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")


def main(args: argparse.Namespace) -> int:
    configurations = write_ready(args.folder)
    print(one_line(f"Wrote the models to {args.folder}. With the engine on your PATH, run one of:"))
    for path in configurations:
        print(" ", one_line(f"specparity run --config {shlex.quote(str(path))}"))
    return Status.OK


_CLIENTS = Path(__file__).parents[1] / "clients"
_ENGINES = ("sglang", "vllm")
_VARIANTS = ("", "-float32", "-cpu")


def write_ready(folder: Path) -> list[Path]:
    """Returns the configurations. A write that fails leaves the folder empty."""
    try:
        insist(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as name:
            draft = Path(name)
            _write_models(draft)
            shutil.copyfile(_CLIENTS / "sglang" / "waivers.toml", draft / "sglang-waivers.toml")
            written = [_write_configuration(draft, engine, variant) for engine in _ENGINES for variant in _VARIANTS]
            for engine in _ENGINES:
                if probe := find_client(engine).probe:
                    write_plugin(probe, draft / "probes" / engine)
            for path in sorted(draft.iterdir()):
                path.rename(folder / path.name)
        return [folder / path.name for path in written]
    except OSError as error:
        raise InputError(f"the models cannot be written to {folder}: {error.strerror}") from error


def _drafters(engine: str) -> list[tuple[str, str, str, dict[str, Any]]]:
    """Each bundled drafter that the engine loads, its method there, its folder, and the changes to its config.json."""
    table = import_module(f"specparity.harness.clients.{engine}.client").BUNDLED_DRAFTERS
    folders = {name: name if changes is None else f"{engine}/{name}" for name, (_, changes) in table.items()}
    folders[OWN_DRAFTER] = SERVED_TARGET
    return [(name, method, folders[name], changes or {}) for name, (method, changes) in table.items()]


def _write_models(folder: Path) -> None:
    for name in (SERVED_TARGET, *SERVED_ADAPTERS):
        _copy(name, folder / name)
    for name, _, path, changes in (row for engine in _ENGINES for row in _drafters(engine)):
        if not (folder / path).exists():
            file = _copy(name, folder / path) / "config.json"
            file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2) + "\n", encoding="utf-8")


def _copy(name: str, folder: Path) -> Path:
    """Without the files' modes, as an installed package may be read-only."""
    folder.mkdir(parents=True)
    for file in (MODELS / name).iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def _write_configuration(folder: Path, engine: str, variant: str) -> Path:
    from jinja2 import Template

    source = (_CLIENTS / engine / "ready.toml.jinja").read_text(encoding="utf-8")
    path = folder / f"{engine}{variant}.toml"
    template = Template(source, trim_blocks=True, keep_trailing_newline=True)
    text = template.render(cpu=variant == "-cpu", float32=bool(variant), drafters=_drafters(engine))
    path.write_text(text, encoding="utf-8")
    return path
