"""The draft model."""

from torch import Tensor

from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import Core
from specparity.golden.recipe.drafters.parts import STEPS, Sequences, blurred
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import generate
from specparity.golden.recipe.layers import stored


def build(core: Core) -> Checkpoint:
    """The target's first and last layers."""
    draw = Draw("draft_model")
    layers = [stored(blurred(core.layers[index], draw), draw) for index in (0, -1)]
    return Checkpoint(model_config("LlamaForCausalLM", 2), core.llama(layers))


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    return generate(drafter, sequences.tokens[:, : root + 1], STEPS)[:, -STEPS:]
