"""Finding a checkpoint by name, and telling one from another."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path

from specparity.engine.errors import InputError

GOLDEN = Path(str(files("specparity.golden")))
MODELS = GOLDEN / "models"
SERVED_TARGET, SERVED_ADAPTERS = "dense", ("lora_a", "lora_b")
"""The bundled models that other engines are given."""
FAMILIES = {
    "qwen3_5": ("mtp",),
    "deepseek_v3": ("mtp",),
    "glm4_moe": ("mtp",),
    "qwen3": ("dflash", "dspark"),
    "qwen3_moe": ("eagle3",),
    "gemma4": ("mtp",),
    "gpt_oss": ("eagle3",),
}
"""The families that `specparity models --family` makes, each with its drafters."""
FAMILY_TARGET = "target"
"""The folder of a family's target. A drafter that is not inside it has a folder of its kind's name beside it."""


def files_hash(root: Path, paths: Iterable[Path]) -> str:
    """A hash of the files' contents and of their names below `root`."""
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, paths)):
        digest.update(file.relative_to(root).as_posix().encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


@cache
def models_hash(*names: str) -> str:
    """A hash of the named bundled models, or of all of them, as goldens and reports store it."""
    files = (*MODELS.glob("*/*.json"), *MODELS.glob("*/*.safetensors"))
    return files_hash(MODELS, (file for file in files if not names or file.parent.name in names))


def contents_digest(folder: Path) -> bytes:
    """A digest of a small checkpoint's config and weights, which does not depend on its name."""
    files = sorted((*folder.glob("*config.json"), *folder.glob("*.safetensors")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def locate_named(name: str, vet: Callable[[Path], None]) -> Path:
    """As `locate`, for a name that a user typed: their own checkpoint comes before a bundled one of that name."""
    return Path(name) if Path(name, "config.json").is_file() else locate(name, vet)


def locate(name: str, vet: Callable[[Path], None] = lambda config: None) -> Path:
    """A bundled model, a folder, or a model on the Hugging Face hub, in that order.

    `vet` is shown a hub model's config.json, and can refuse it before the weights are downloaded.
    """
    bundled = sorted(folder.name for folder in MODELS.iterdir())
    if name in bundled:
        return MODELS / name
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    folder = _download(name, "*.json", "*.jinja", "mask_embedding.pt")
    vet(folder / "config.json")
    if not any(_download(name, "*.safetensors").glob("*.safetensors")):
        _download(name, "pytorch_model*.bin")
    return folder


def _download(name: str, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors share no narrower base class
        raise InputError(
            f"unknown checkpoint {name!r}: it is not a folder or a bundled model, "
            f"and the Hugging Face hub did not give it ({type(error).__name__})"
        ) from error
