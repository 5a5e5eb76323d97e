"""The lengths at which a model or its server works differently, for `EngineInfo.boundaries`."""

import json
from contextlib import suppress
from pathlib import Path


def stated_boundaries(**lengths: object) -> dict[str, int]:
    """Engines spell a length that does not apply as None, 0 or -1, and a block of one token is no boundary."""
    return {name.replace("_", " "): size for name, size in lengths.items() if type(size) is int and size > 1}


def model_boundaries(folder: Path | None) -> dict[str, int]:
    """From the config.json beside a tokenizer. The server has loaded its own, so a missing one is no error here."""
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes()) if folder else {}
        text = config.get("text_config") or config
        window = None if text.get("use_sliding_window") is False else text.get("sliding_window")
        return stated_boundaries(window=window, attention_chunk=text.get("attention_chunk_size"))
    return {}
