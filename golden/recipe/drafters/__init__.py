"""The bundled drafters. Each is the target's layer 0, plus a way to learn what the previous position hands over.

Each is a module named as in `Settings.drafter`, with two functions. `build(core)` gives its checkpoint, and
`chain(drafter, sequences, root)` its [batch, STEPS] greedy drafts after position `root`, to measure how good it is.
"""

from importlib import import_module
from types import ModuleType

from specparity.engine.settings import DRAFTER_TRAITS, OWN_DRAFTER

DRAFTERS = tuple(
    name for name, traits in DRAFTER_TRAITS.items() if traits.bundled and traits.checkpoint and name != OWN_DRAFTER
)


def recipe(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
