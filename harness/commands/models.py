"""Write the tiny models as vLLM and SGLang load them, with configurations that judge those engines."""

import argparse
import json
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.core.checkpoints import MODELS, SERVED_ADAPTERS, SERVED_TARGET
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")


def main(args: argparse.Namespace) -> int:
    configurations = write_ready(args.folder)
    print(one_line(f"Wrote the models to {args.folder}. With the engine on your PATH, run one of:"))
    for path in configurations:
        print(" ", one_line(f"specparity run --config {shlex.quote(str(path))}"))
    return Status.OK


_CLIENTS = Path(__file__).parents[1] / "clients"
_AS_THEY_ARE = (SERVED_TARGET, "draft_model", *SERVED_ADAPTERS)
# The bundled EAGLE-3 head has a short limit on purpose, which SGLang refuses.
_EAGLE3 = {"max_position_embeddings": 4096}
_HEADS: dict[str, dict[str, dict[str, Any]]] = {
    # SGLang names the layers whose outputs the head reads.
    "sglang": {"eagle": {}, "eagle3": _EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}},
    "vllm": {
        "eagle": {"architectures": ["LlamaForCausalLM"]},
        "eagle3": _EAGLE3 | {"architectures": ["LlamaForCausalLM"]},
    },
}
"""What each engine needs changed in a head's config.json."""


def write_ready(folder: Path) -> list[Path]:
    """Returns the configurations. A write that fails leaves the folder empty."""
    try:
        insist(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as name:
            draft = Path(name)
            _write_models(draft)
            shutil.copyfile(_CLIENTS / "sglang" / "waivers.toml", draft / "sglang-waivers.toml")
            written = [_write_configuration(draft, engine, cpu) for engine in _HEADS for cpu in (False, True)]
            for path in sorted(draft.iterdir()):
                path.rename(folder / path.name)
        return [folder / path.name for path in written]
    except OSError as error:
        raise InputError(f"the models cannot be written to {folder}: {error.strerror}") from error


def _write_models(folder: Path) -> None:
    for name in _AS_THEY_ARE:
        _copy(name, folder / name)
    for engine, heads in _HEADS.items():
        for name, changes in heads.items():
            file = _copy(name, folder / engine / name) / "config.json"
            file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=2) + "\n", encoding="utf-8")


def _copy(name: str, folder: Path) -> Path:
    """Without the files' modes, as an installed package may be read-only."""
    folder.mkdir(parents=True)
    for file in (MODELS / name).iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


def _write_configuration(folder: Path, engine: str, cpu: bool) -> Path:
    from jinja2 import Template

    source = (_CLIENTS / engine / "ready.toml.jinja").read_text(encoding="utf-8")
    path = folder / (f"{engine}-cpu.toml" if cpu else f"{engine}.toml")
    path.write_text(Template(source, trim_blocks=True, keep_trailing_newline=True).render(cpu=cpu), encoding="utf-8")
    return path
