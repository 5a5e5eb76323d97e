"""The bundled models as other engines load them, with configurations that judge those engines on them."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.checkpoints import MODELS

TARGET = "dense"
ADAPTERS = ("lora_a", "lora_b")
_AS_THEY_ARE = (TARGET, "draft_model", *ADAPTERS)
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
            shutil.copyfile(Path(__file__).with_name("sglang-waivers.toml"), draft / "sglang-waivers.toml")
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

    source = Path(__file__).with_name(f"{engine}.toml.jinja").read_text(encoding="utf-8")
    path = folder / (f"{engine}-cpu.toml" if cpu else f"{engine}.toml")
    path.write_text(Template(source, trim_blocks=True, keep_trailing_newline=True).render(cpu=cpu), encoding="utf-8")
    return path
