"""Write the tiny models as vLLM and SGLang load them, with configurations that judge those engines."""

import argparse
import json
import shlex
import shutil
from importlib import import_module
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import DRAFTER_TRAITS, OWN_DRAFTER
from specparity.harness.clients.registry import find_client
from specparity.harness.core.checkpoints import FAMILIES, MODELS, SERVED_ADAPTERS, SERVED_TARGET
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.drivers.served.probing import write_plugin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--family", choices=FAMILIES, help="a tiny model of this family with its heads, not the Llama")


def main(args: argparse.Namespace) -> int:
    configurations = write_ready(args.folder, args.family)
    print(one_line(f"Wrote the models to {args.folder}. With the engine on your PATH, run one of:"))
    for path in configurations:
        print(" ", one_line(f"specparity run --config {shlex.quote(str(path))}"))
    return Status.OK


_CLIENTS = Path(__file__).parents[1] / "clients"
_ENGINES = ("sglang", "vllm")
_SGLANG_NEEDS_A_GPU = ("qwen3", "gemma4")
_VARIANTS = ("", "-float32", "-cpu")


def write_ready(folder: Path, family: str | None = None) -> list[Path]:
    """Returns the configurations. A write that fails leaves the folder empty."""
    try:
        insist(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as name:
            draft = Path(name)
            written = _write_family(draft, family) if family else _write_bundled(draft)
            shutil.copyfile(_CLIENTS / "sglang" / "waivers.toml", draft / "sglang-waivers.toml")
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


def _write_bundled(folder: Path) -> list[Path]:
    for name in (SERVED_TARGET, *SERVED_ADAPTERS):
        _copy(name, folder / name)
    for name, _, path, changes in (row for engine in _ENGINES for row in _drafters(engine)):
        if not (folder / path).exists():
            file = _copy(name, folder / path) / "config.json"
            file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2) + "\n", encoding="utf-8")
    return [
        _write_configuration(
            folder / f"{engine}{variant}.toml",
            f"{engine}/ready",
            cpu=variant == "-cpu",
            float32=bool(variant),
            drafters=_drafters(engine),
        )
        for engine in _ENGINES
        for variant in _VARIANTS
    ]


def _write_family(folder: Path, family: str) -> list[Path]:
    """A family with two drafters gets configurations for each."""
    from specparity.golden.families.checkpoints import make

    drafters = FAMILIES[family]
    for name, checkpoint in make(family, drafters).items():
        checkpoint.save(folder / name)
        for file in (MODELS / SERVED_TARGET).glob("tokenizer*"):
            shutil.copyfile(file, folder / name / file.name)
    return [
        _write_configuration(
            folder / f"{engine}{'' if drafter == drafters[0] else f'-{drafter}'}{variant}.toml",
            f"{engine}/family",
            cpu=variant == "-cpu",
            dynamic=variant == "-dynamic",
            family=family,
            drafter=drafter,
            apart=(folder / drafter).is_dir(),
            parallel=DRAFTER_TRAITS[drafter].parallel,
        )
        for engine, drafter in product(_ENGINES, drafters)
        for variant in _family_variants(engine, family)
    ]


def _family_variants(engine: str, family: str) -> tuple[str, ...]:
    if engine == "sglang":
        return ("",) if family in _SGLANG_NEEDS_A_GPU else ("", "-cpu")
    return ("", "-dynamic", "-cpu") if family == "qwen3_5" else ("", "-cpu")


def _copy(name: str, folder: Path) -> Path:
    """Without the files' modes, as an installed package may be read-only."""
    folder.mkdir(parents=True)
    for file in (MODELS / name).iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def _write_configuration(path: Path, template: str, **values: Any) -> Path:
    from jinja2 import Template

    source = (_CLIENTS / f"{template}.toml.jinja").read_text(encoding="utf-8")
    path.write_text(Template(source, trim_blocks=True, keep_trailing_newline=True).render(values), encoding="utf-8")
    return path
