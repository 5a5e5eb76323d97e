"""A family's target with its heads."""

from specparity.golden.families import heads
from specparity.golden.families.parts import Builder
from specparity.golden.families.targets import BLUEPRINTS
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.layout import LAYERS

LAST_LAYER = 0.5
"""The last layer votes more quietly, as EAGLE-3 and DFlash cannot see what it adds."""


def make(family: str, drafters: tuple[str, ...]) -> dict[str, Checkpoint]:
    """By folder: `target`, and each of the drafters that is not inside it."""
    blueprint = BLUEPRINTS[family]
    b = Builder(family, blueprint.width, centred=blueprint.centred)
    final = b.ends(blueprint.embedding_scale)
    for index in range(LAYERS):
        blueprint.layer(b, f"model.layers.{index}", index, blueprint.gain * (LAST_LAYER if index == LAYERS - 1 else 1))
    stated = model_config(blueprint.architecture, LAYERS, hidden_size=blueprint.width, attention_bias=False)
    config = {name: value for name, value in (stated | blueprint.config).items() if value is not None}
    made = {"target": Checkpoint(config, b.weights)}
    for kind in drafters:
        if kind == "mtp" and family == "gemma4":
            made[kind] = heads.assistant(blueprint, final, config)
        elif kind == "mtp":
            heads.add_mtp(b, blueprint, final)
        else:
            made[kind] = heads.eagle3() if kind == "eagle3" else getattr(heads, kind)(final)
    return made
