"""What each drafter proposes along a known sequence, to measure how often it is right."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.golden.recipe.forward import Pass, add_mlp, attention, causal, linear, norm, run, within
from specparity.golden.recipe.layout import MASK, Weights

STEPS = 3


@dataclass(frozen=True)
class Sequences:
    """Tokens [batch, length] and what the target made of them."""

    target: Weights
    tokens: Tensor
    seen: Pass

    def embed(self, tokens: Tensor) -> Tensor:
        return self.target["model.embed_tokens.weight"][tokens]

    def best(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.target, "lm_head").argmax(-1)

    def masks(self, count: int) -> Tensor:
        return torch.full((len(self.tokens), count), MASK)


def chain(name: str, drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    """[batch, STEPS] greedy drafts after the token at position `root`."""
    if name == "dflash":
        return _block(drafter, sequences, root)
    tokens, seen = sequences.tokens[:, : root + 1], sequences.seen
    if name == "pard":
        return run(drafter, torch.cat([tokens, sequences.masks(STEPS - 1)], 1)).logits[:, root:].argmax(-1)
    features = seen.hidden[:, :root]
    if name == "eagle3":
        states = [seen.states[index][:, :root] for index in drafter.config["eagle_aux_hidden_state_layer_ids"]]
        features = linear(torch.cat(states, -1), drafter.weights, "fc")
    for _ in range(STEPS):
        if name == "draft_model":
            draft = run(drafter, tokens).logits[:, -1:].argmax(-1)
        else:
            step = {"eagle": _eagle, "eagle3": _eagle3, "mtp": _mtp}[name]
            out = step(drafter.weights, sequences.embed(tokens[:, 1:]), features)[:, -1:]
            draft = _own_best(drafter.weights, out) if name == "eagle3" else sequences.best(out)
            features = torch.cat([features, out], 1)
        tokens = torch.cat([tokens, draft], 1)
    return tokens[:, -STEPS:]


def lookup(tokens: list[int]) -> list[int]:
    """N-gram drafts: what followed the most recent occurrence of the longest suffix, of up to three tokens."""
    for size in (3, 2, 1):
        for stop in range(len(tokens) - 1, size - 1, -1):
            if tokens[stop - size : stop] == tokens[-size:]:
                return tokens[stop : stop + STEPS]
    return []


def _eagle(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    x, layer = linear(torch.cat([embedded, features], -1), weights, "fc"), within(weights, "layers.0")
    return add_mlp(x + attention(x, layer, causal(x.shape[1])), layer)


def _eagle3(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    layer = within(weights, "midlayer")
    x = torch.cat([norm(embedded, layer, "input_layernorm"), norm(features, layer, "hidden_norm")], -1)
    return add_mlp(features + attention(x, layer, causal(x.shape[1])), layer)


def _own_best(weights: Weights, out: Tensor) -> Tensor:
    best = linear(norm(out, weights, "norm"), weights, "lm_head").argmax(-1)
    return best + weights["d2t"][best]


def _mtp(weights: Weights, embedded: Tensor, features: Tensor) -> Tensor:
    joined = torch.cat([norm(embedded, weights, "enorm"), norm(features, weights, "hnorm")], -1)
    x, layer = linear(joined, weights, "eh_proj"), within(weights, "layers.0")
    x = x + attention(norm(x, layer, "input_layernorm"), layer, causal(x.shape[1]), interleaved=True)
    return norm(add_mlp(x, layer), weights, "norm")


def _block(drafter: Checkpoint, sequences: Sequences, root: int) -> Tensor:
    weights = drafter.weights
    states = [sequences.seen.states[index + 1][:, :root] for index in drafter.config["target_layer_ids"]]
    context = norm(linear(torch.cat(states, -1), weights, "fc"), weights, "hidden_norm")
    x = sequences.embed(torch.cat([sequences.tokens[:, root : root + 1], sequences.masks(STEPS)], 1))
    for index in range(drafter.config["num_hidden_layers"]):
        layer = within(weights, f"layers.{index}")
        rows = torch.cat([context, norm(x, layer, "input_layernorm")], 1)
        everything = torch.ones(rows.shape[1], rows.shape[1], dtype=torch.bool)
        x = add_mlp(x + attention(rows, layer, everything)[:, root:], layer)
    return sequences.best(norm(x[:, 1:], weights, "norm"))
