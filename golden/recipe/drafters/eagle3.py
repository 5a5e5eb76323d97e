"""The EAGLE-3 head, which drafts from a part of the vocabulary."""

import torch
from torch import Tensor

from specparity.golden.recipe import layout as at
from specparity.golden.recipe.checkpoint import Checkpoint, model_config
from specparity.golden.recipe.core import LAST_LAYER_RMS, Core
from specparity.golden.recipe.drafters.parts import LEAK, Sequences, blend, blurred, head_chain
from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.forward import add_mlp, attention, causal, linear, norm, within
from specparity.golden.recipe.layers import KV_WIDTH, copy, prefixed, stored
from specparity.golden.recipe.layout import WIDTH, Weights, head

DRAFT_VOCAB = 224


def build(core: Core) -> Checkpoint:
    """The residual is the previous position's state, so head 0 writes the difference to the new one."""
    draw = Draw("eagle3")
    layer, identity = copy(core.layers[0]), torch.eye(WIDTH)
    feature = {name: torch.zeros_like(layer[name]) for name in "qkv"}
    feature["k"] = draw.matrix(KV_WIDTH, WIDTH, LEAK, reads=at.FREE)
    feature["v"] = draw.matrix(KV_WIDTH, WIDTH, LEAK / 2, reads=at.FREE)
    feature["v"][head(0)] = (core.handover - LAST_LAYER_RMS * identity)[at.STATE]
    layer["v"][head(0)] = core.own[at.STATE]
    layer["o"][:, head(0)], layer["o"][:, head(1)] = identity[:, at.STATE], 0
    layer = blurred(layer, draw)
    for name in "qkv":
        layer[name] = torch.cat([layer[name], feature[name]], dim=1)
    weights = stored(layer, draw)
    norms = weights["input_layernorm.weight"]
    weights |= {"input_layernorm.weight": norms[:WIDTH].clone(), "hidden_norm.weight": norms[WIDTH:].clone()}
    kept = _draft_vocabulary(draw)
    outer = {
        "fc.weight": blend(identity, 3, draw),
        "norm.weight": core.norm,
        "lm_head.weight": (core.head / core.norm)[kept],
        "d2t": kept - torch.arange(DRAFT_VOCAB),
        "t2d": torch.isin(torch.arange(at.VOCAB), kept),
    }
    config = model_config(
        "LlamaForCausalLMEagle3",
        1,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
        draft_vocab_size=DRAFT_VOCAB,
        max_position_embeddings=32,
    )
    return Checkpoint(config, outer | prefixed("midlayer", weights))


def chain(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    weights = drafter.weights
    states = [sequences.seen.states[index][:, :root] for index in drafter.config["eagle_aux_hidden_state_layer_ids"]]
    features = linear(torch.cat(states, -1), weights, "fc")
    return head_chain(weights, sequences, root, features, _step, lambda out: _own_best(weights, out))


def _step(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    layer = within(weights, "midlayer")
    x = torch.cat([norm(embedded, layer, "input_layernorm"), norm(features, layer, "hidden_norm")], -1)
    return add_mlp(features + attention(x, layer, causal(x.shape[1])), layer)


def _own_best(weights: Weights, out: Tensor) -> Tensor:
    best = linear(norm(out, weights, "norm"), weights, "lm_head").argmax(-1)
    return best + weights["d2t"][best]


def _draft_vocabulary(draw: Draw) -> Tensor:
    """Ascending target ids. EOS is among them, so that it can fall inside an accepted run."""
    words = draw.uniform(at.VOCAB - at.FIRST_WORD).argsort()[: DRAFT_VOCAB - 1] + at.FIRST_WORD
    return torch.cat([torch.tensor([at.EOS]), words.sort().values])
