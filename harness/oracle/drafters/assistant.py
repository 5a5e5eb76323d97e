"""Gemma 4's assistant: it has queries only, and attends to the target's own KV. It runs on transformers' code."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from specparity.engine.errors import InputError
from specparity.harness.core.features import QUERY_BEFORE_ROOT
from specparity.harness.oracle.architecture import FULL, SLIDING
from specparity.harness.oracle.checkpoint import CheckpointConfig, Weights
from specparity.harness.oracle.decoder import Context
from specparity.harness.oracle.drafters.base import Autoregressive, DraftPass, States, must_fit
from specparity.harness.oracle.drafters.inner_mtp import additive, bookkeeper
from specparity.harness.oracle.target import TargetModel
from specparity.harness.oracle.transformers_target import TransformersModel, library, loaded, text_section

_KINDS = (FULL, SLIDING)


@dataclass(frozen=True)
class GemmaAssistant(Autoregressive):
    """A state is its own last hidden state, which gives the logits, beside what it feeds back."""

    target: TransformersModel

    shifted = True

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        folder, like = config.path.parent, target.weights
        config.only("model_type", "gemma4_assistant", "gemma4_unified_assistant")
        if not (isinstance(target, TransformersModel) and target.config.model_type.startswith("gemma4")):
            raise InputError(f"{folder} does not fit the target: an assistant needs a Gemma 4")
        must_fit(config, "backbone_hidden_size", config.size("backbone_hidden_size"), target.arch.width)
        must_fit(config, "vocab_size", text_section(config).size("vocab_size"), target.arch.vocab_size)
        return cls(bookkeeper(target, Weights(folder, like.dtype, like.device, str)), target, (-1,))

    @cached_property
    def _model(self) -> Any:
        weights = self.net.weights
        return loaded(library(str(weights.folder)).AutoModelForCausalLM, weights.folder, weights)

    def prefill(self, tokens: Tensor, states: States) -> DraftPass:
        features, context = states(-1), self.net.begin(len(tokens) - 1)
        _, caches = self.target.last_read(tuple(tokens[:-1].tolist()))
        kinds = self.target.config.layer_types
        context.cache.update({_KINDS.index(kinds[layer]): pair for layer, pair in caches.items()})  # The last wins.
        return DraftPass(context, self.feed(tokens[1:], features, context))

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        """Drafts add no keys, so every level of a tree is computed at the position of its root."""
        model, before_root = self._model, QUERY_BEFORE_ROOT in self.conventions
        x = model.pre_projection(torch.cat((self.target.embed(tokens), features[:, -self.target.arch.width :]), 1))
        seen = context.mask()[:, : context.cache[0][0].shape[2]]
        roots = seen.sum(1)
        # transformers lets a window hold one key more than the engines do.
        window = model.config.get_text_config().sliding_window + (not before_root)
        near = seen & (torch.arange(seen.shape[1], device=seen.device) >= roots[:, None] - window)
        own = model.model(
            inputs_embeds=x[None],
            attention_mask={FULL: additive(seen, x), SLIDING: additive(near, x)},
            position_ids=roots[None] - int(before_root),
            shared_kv_states={_KINDS[index]: pair for index, pair in context.cache.items()},
            use_cache=False,
        ).last_hidden_state[0]
        return torch.cat((own, model.post_projection(own)), 1)

    def logits(self, states: Tensor) -> Tensor:
        model, own = self._model, states[:, : -self.target.arch.width]
        if model.masked_embedding is None:
            logits: Tensor = model.lm_head(own)
            return logits
        # Row by row: it gathers a table for each, and gives the tokens that it left out the whole batch's least score.
        return torch.cat([model.masked_embedding(row[None, None], model.lm_head.weight)[0] for row in own])

    def kv(self, context: Context) -> None:
        return None
