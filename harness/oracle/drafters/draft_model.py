"""Drafters that are whole language models: a plain one, and PARD, which drafts all steps from mask tokens."""

from typing import Self

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.harness.oracle.architecture import LINEAR
from specparity.harness.oracle.checkpoint import CheckpointConfig
from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.drafters.base import Autoregressive, DraftPass, Parallel, must_fit
from specparity.harness.oracle.target import TargetModel, open_model


def _open_whole(config: CheckpointConfig, target: TargetModel) -> Decoder:
    net = open_model(folder := config.path.parent, target.weights.dtype, target.weights.device)
    insist(LINEAR not in net.arch.layer_types, f"{folder}: a draft model with {LINEAR} layers is not supported")
    must_fit(config, "vocab_size", net.arch.vocab_size, target.arch.vocab_size)
    return net


class DraftModel(Autoregressive):
    kind = "draft_model"

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        return cls(_open_whole(config, target), target, ())

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        return self.net.run(self.embed(tokens), context)


class Pard(Parallel):
    kind, marker, noise, precedence = "pard", "pard_token", 0.35, 0

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        mask_token = config.size("pard_token", least=0, most=target.arch.vocab_size - 1)
        return cls(_open_whole(config, target), target, (), mask_token)

    def predict(self, prefill: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        masks = roots.new_full((len(roots), num_steps - 1), self.mask_token)
        causal = prefill.context.everything(num_steps - 1, num_steps - 1).tril()
        return torch.cat((prefill.states[roots, None], self.run_blocks(prefill, roots + 1, masks, causal)), 1)
