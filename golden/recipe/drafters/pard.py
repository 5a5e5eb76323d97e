"""The PARD model."""

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import LAST_LAYER_RMS, Core
from specparity.golden.recipe.drafters.parts import STEPS, Sequences, blurred
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import run
from specparity.golden.recipe.layers import copy, look_back, stored
from specparity.golden.recipe.layout import head


def build(core: Core) -> Checkpoint:
    """Head 1 guesses the handover from the previous token. That is also all that the first mask has to go on."""
    draw = Draw("pard")
    layer = copy(core.layers[0])
    look_back(layer, 1, 1, at.CONSTANT_VALUE)
    layer["o"][:, head(1)] = core.handover @ layer["o"][:, head(0)] / LAST_LAYER_RMS
    config = model_config("LlamaForCausalLM", 1, pard_token=at.MASK)
    return Checkpoint(config, core.llama([stored(blurred(layer, draw), draw)]))


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    tokens = torch.cat([sequences.tokens[:, : root + 1], sequences.masks(STEPS - 1)], 1)
    return run(drafter, tokens).logits[:, root:].argmax(-1)
