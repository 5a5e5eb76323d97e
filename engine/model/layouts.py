"""The layouts in which projects publish draft heads, brought into that of the bundled ones."""

import re
from typing import Any

from torch import Tensor

_SECTIONS = ("transformer_layer_config", "dflash_config")
_RENAMES = {r"^model\.": "", r"^(midlayer|transformer)\.": "layers.0.", r"^fusion_fc\.": "fc."}


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """speculators keeps a head's sizes in a section of its config, and SpecForge keeps DFlash's settings in one."""
    for section in map(config.get, _SECTIONS):
        if isinstance(section, dict):
            config = config | {name: value for name, value in section.items() if value is not None}
    return config


def renamed(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A head, which has a projection of the target's states, gets the usual names. Any other model keeps its own."""
    head = tensors
    for pattern, usual in _RENAMES.items():
        head = {re.sub(pattern, usual, name): tensor for name, tensor in head.items()}
    return head if head.keys() & {"fc.weight", "eh_proj.weight"} else tensors
