"""A whole language model: the target, or a drafter that is a model of its own."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.config import MODEL_TYPES
from specparity.engine.model.layers import Attention, Block, Layer, Loader, Pass
from specparity.engine.model.recurrent import GatedDelta
from specparity.engine.model.rotary import Rotary
from specparity.engine.model.routed import Experts, IndexedAttention
from specparity.engine.model.storage import KVCache
from specparity.engine.peers import Stage
from specparity.engine.rows import Rows
from specparity.engine.runtime import Runtime

FINAL = -1
"""As a tap, the hidden state after the final norm. Tap n >= 0 is the residual stream after n layers."""


class PerToken(NamedTuple):
    """What a pass gives for each row. A model that lacks one of them gives it with no columns."""

    hidden: Tensor
    features: Tensor
    """The tapped hidden states, side by side."""
    routing: Tensor
    states: Tensor


class Llama:
    def __init__(self, checkpoint: Checkpoint, runtime: Runtime, positions: int, stage: Stage | None = None) -> None:
        kind = checkpoint.setting("model_type")
        insist(kind in MODEL_TYPES, f"{checkpoint.folder} is a {kind} model, not one of {', '.join(MODEL_TYPES)}")
        loader = Loader(checkpoint, runtime)
        self.runtime, self.adaptable = runtime, loader.adaptable
        self.stage, self.depth = stage or Stage(), len(loader.config.layer_types)
        numbers = self.stage.layers(self.depth)
        self.config = replace(loader.config, layer_types=loader.config.layer_types[numbers.start : numbers.stop])
        self.vocab_size = checkpoint.size("vocab_size")
        self.rotary = Rotary(checkpoint, runtime, self.config.head_dim, positions)
        self.embedding = loader.weight("model.embed_tokens.weight", self.vocab_size, self.config.hidden)
        head = "model.embed_tokens" if checkpoint.setting("tie_word_embeddings", False) else "lm_head"
        self.head = loader.head(head, self.vocab_size)
        self.norm = loader.norm("model.norm")
        self.layers = [self._layer(loader, number, place) for place, number in enumerate(numbers)]
        self.input_norms = [loader.norm(f"model.layers.{number}.input_layernorm") for number in numbers]
        blocks = [block for layer in self.layers for block in (layer.mixer, layer.mlp)]
        self.recurrent = [block for block in blocks if isinstance(block, GatedDelta)]
        self.state_width = sum(block.width for block in self.recurrent)
        self.routing_width = sum(block.chosen for block in blocks if isinstance(block, Experts | IndexedAttention))

    def _layer(self, loader: Loader, number: int, place: int) -> Layer:
        """`number` counts the model's layers, and `place` this stage's."""
        prefix, kind = f"model.layers.{number}", self.config.layer_types[place]
        recurrent_before = self.config.layer_types[:place].count("linear_attention")
        mixer: Block
        if kind == "linear_attention":
            mixer = GatedDelta(loader, f"{prefix}.linear_attn", recurrent_before)
        elif number in loader.checkpoint.setting("indexer_layers", ()):
            mixer = IndexedAttention(loader, f"{prefix}.self_attn", place - recurrent_before)
        else:
            window = self.config.window if kind == "sliding_attention" else None
            mixer = Attention(loader, f"{prefix}.self_attn", place - recurrent_before, window)
        routed = number in loader.checkpoint.setting("moe_layers", ())
        return Layer(loader, prefix, mixer, Experts(loader, f"{prefix}.mlp") if routed else None)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    def forward(
        self,
        tokens: Tensor,
        rows: Rows,
        cache: KVCache,
        taps: tuple[int, ...] = (),
        adapters: Tensor | None = None,
        states: Tensor | None = None,
    ) -> PerToken:
        """`tokens` is [T], and `states` [B, state_width] is where each request's first row starts from."""
        initial = None if states is None else states.unflatten(1, (len(self.recurrent), -1))
        current = Pass(rows, cache, self.rotary.at(rows.positions), adapters, initial)
        stream = self.stage.receive(self.embed(tokens), self.depth)
        for norm, layer in zip(self.input_norms, self.layers, strict=True):
            stream.append(layer(norm(stream[-1]), stream[-1], current))
        stream = self.stage.send(stream, self.depth)
        stream.append(self.norm(stream[-1]))
        columns = ([stream[tap] for tap in taps], current.routing, current.states)
        return PerToken(stream[FINAL], *(torch.cat(parts, 1) if parts else stream[0][:, :0] for parts in columns))
