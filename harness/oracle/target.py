"""A whole model, and its teacher-forced pass over a sequence."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.oracle.architecture import read_model
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes, Weights
from specparity.harness.oracle.decoder import Context, Decoder, Lora
from specparity.harness.oracle.memo import Memo

if TYPE_CHECKING:
    from specparity.engine.trace import Array

Routing = tuple[Tokens, ...]


def open_model(folder: Path, dtype: torch.dtype, device: str) -> Decoder:
    config = CheckpointConfig.read(folder / "config.json")
    arch = read_model(config)
    weights = Weights(folder, dtype, device, lambda name: name.removeprefix("model."))
    table = (arch.vocab_size, arch.width)
    required: Shapes = {"embed_tokens.weight": table, "norm.weight": (arch.width,), **arch.shapes()}
    if not config.flag("tie_word_embeddings"):
        required["lm_head.weight"] = table
    weights.expect("the model that its config.json describes", required, {"lm_head.weight": table})
    return Decoder(arch, weights)


def frozen(tensor: Tensor) -> Array:
    """As a read-only array, because the oracle may hand out the same memory again."""
    array = tensor.cpu().numpy()
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class TargetPass:
    states: tuple[Tensor, ...]
    """Each layer's input, then the last layer's output, then that after the final norm."""
    context: Context


class Target:
    def __init__(self, decoder: Decoder, adapters: Path | None) -> None:
        self.decoder = decoder
        self._adapters = adapters
        self._adapted: dict[str | None, Decoder] = {None: decoder}
        self.passes: Memo[object] = Memo(megabytes=256)
        """Recent passes. Its drafters keep theirs here too, so that the passes over a sequence are evicted together."""
        self._streamed: dict[Tokens, dict[int, Tensor]] = {}

    def adapted(self, adapter: str | None) -> Decoder:
        if adapter is not None and adapter not in self._adapted:
            folder = Path(adapter)
            if self._adapters and (self._adapters / adapter).is_dir():
                folder = self._adapters / adapter
            insist(folder.is_dir(), f"the adapter {adapter!r} is not a folder")
            self._adapted[adapter] = replace(self.decoder, lora=Lora.read(folder, self.decoder.weights))
        return self._adapted[adapter]

    def check(self, tokens: Tokens) -> None:
        size = self.decoder.arch.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise InputError(f"token {stray} is outside the target's vocabulary of {size}")

    def forced(self, routing: Routing | None, length: int) -> Routing:
        """The rows of `routing` that bear on a sequence's first `length` tokens."""
        return routing[:length] if routing and self.decoder.arch.routing_width else ()

    def read(self, tokens: Tokens, adapter: str | None, routing: Routing | None) -> TargetPass:
        forced = self.forced(routing, len(tokens))
        if isinstance(known := self.passes.get((tokens, adapter, forced)), TargetPass):
            return known
        self.check(tokens)
        decoder = self.adapted(adapter)
        context = decoder.begin(len(tokens), forced)
        states = [decoder.embed(decoder.ids(tokens))]
        for index in range(decoder.arch.depth):
            states.append(decoder.layer(index, states[-1], context))
        states.append(decoder.norm("norm", states[-1]))
        size = context.size + sum(state.nbytes for state in states)
        done = TargetPass(tuple(states), context)
        self.passes.put((tokens, adapter, forced), done, size)
        return done

    def state(self, tap: int, tokens: Tokens, adapter: str | None, routing: Routing | None) -> Tensor:
        """The hidden states at `tap`, an index into `TargetPass.states`."""
        streamed = self._streamed.get(tokens, {}) if adapter is None and not routing else {}
        return streamed[tap] if tap in streamed else self.read(tokens, adapter, routing).states[tap]

    @torch.inference_mode()
    def stream(self, sequences: Collection[Tokens], taps: Collection[int]) -> None:
        """Computes and keeps the sequences' states at `taps` with one layer in memory at a time, for large models."""
        decoder = self.decoder
        self._streamed = {tokens: {} for tokens in sequences}
        states = {tokens: decoder.embed(decoder.ids(tokens)) for tokens in sequences}
        for index in range(decoder.arch.depth + 1):
            for tokens, x in states.items():
                if index in taps:
                    self._streamed[tokens][index] = x
                if index < decoder.arch.depth:
                    states[tokens] = decoder.layer(index, x, decoder.begin(len(tokens)))
                else:
                    self._streamed[tokens][-1] = decoder.norm("norm", x)
            decoder.weights.unload(f"layers.{index}.")
