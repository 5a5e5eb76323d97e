"""Finding a checkpoint by name."""

import hashlib
from importlib.resources import files
from pathlib import Path

from specparity.engine.errors import InputError

GOLDEN = Path(str(files("specparity.golden")))
MODELS = GOLDEN / "models"


def contents_digest(folder: Path) -> bytes:
    """What a small checkpoint holds, whatever it is called."""
    files = sorted((*folder.glob("*config.json"), *folder.glob("*.safetensors")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def locate(name: str) -> Path:
    """A bundled model, a folder, or a model on the Hugging Face hub, in that order."""
    bundled = sorted(folder.name for folder in MODELS.iterdir())
    if name in bundled:
        return MODELS / name
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "*.jinja", "*.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # the hub's errors share no narrower base class
        raise InputError(
            f"unknown checkpoint {name!r}: it is not a folder or a bundled model, "
            f"and the Hugging Face hub did not give it ({type(error).__name__})"
        ) from error
    return folder
