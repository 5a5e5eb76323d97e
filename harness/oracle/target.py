"""A whole model, and its teacher-forced pass over a sequence."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.oracle.architecture import read_model
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes, Weights
from specparity.harness.oracle.decoder import Context, Decoder, Lora
from specparity.harness.oracle.memo import Memo
from specparity.harness.oracle.routing import Router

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


class Sizes(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def depth(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def routing_width(self) -> int: ...


class TargetModel(Protocol):
    """What heads and scoring need of a target: our own `Decoder`, or a model of transformers."""

    @property
    def arch(self) -> Sizes: ...
    @property
    def weights(self) -> Weights: ...
    def ids(self, values: Tokens | list[int]) -> Tensor: ...
    def embed(self, tokens: Tensor) -> Tensor: ...
    def logits(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class TargetPass:
    states: tuple[Tensor, ...]
    """Each layer's input, then the last layer's output, then that after the final norm."""
    kv: Callable[[], Tensor | None]
    """[attention layers, 2, tokens, kv_heads, head_dim]. None if the layers' caches have no common shape."""
    router: Router
    size: int


class Target(ABC):
    decoder: TargetModel

    def __init__(self) -> None:
        self.passes: Memo[object] = Memo(megabytes=256)
        """Recent passes. Its drafters keep theirs here too, so that the passes over a sequence are evicted together."""
        self._streamed: dict[Tokens, dict[int, Tensor]] = {}

    @abstractmethod
    def compute(self, tokens: Tokens, adapter: str | None, forced: Routing) -> TargetPass:
        """The teacher-forced pass."""

    @abstractmethod
    def decode(self, prompt: Tokens, adapter: str | None) -> Generator[Tensor, int, None]:
        """Yields the logits after the prompt, and then after each token that is sent in."""

    def stream(self, sequences: Collection[Tokens], taps: Collection[int]) -> None:  # noqa: B027
        """Prepares the sequences' states at `taps`, where the target can do that in less memory than `read`."""

    def recurrent_states(self, tokens: Tokens) -> Tensor | None:
        """As `Decoded.state`, after these tokens. None if no engine's states can be compared with this target's."""
        return None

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
        done = self.compute(tokens, adapter, forced)
        self.passes.put((tokens, adapter, forced), done, done.size + sum(state.nbytes for state in done.states))
        return done

    def state(self, tap: int, tokens: Tokens, adapter: str | None, routing: Routing | None) -> Tensor:
        """The hidden states at `tap`, an index into `TargetPass.states`."""
        streamed = self._streamed.get(tokens, {}) if adapter is None and not routing else {}
        return streamed[tap] if tap in streamed else self.read(tokens, adapter, routing).states[tap]


@dataclass(frozen=True)
class _OwnPass(TargetPass):
    context: Context


class OwnTarget(Target):
    """A target on our own model code, which is exact in float64."""

    decoder: Decoder

    def __init__(self, decoder: Decoder, adapters: Path | None) -> None:
        super().__init__()
        self.decoder, self._adapters = decoder, adapters
        self._adapted: dict[str | None, Decoder] = {None: decoder}

    def adapted(self, adapter: str | None) -> Decoder:
        if adapter is not None and adapter not in self._adapted:
            folder = Path(adapter)
            if self._adapters and (self._adapters / adapter).is_dir():
                folder = self._adapters / adapter
            insist(folder.is_dir(), f"the adapter {adapter!r} is not a folder")
            self._adapted[adapter] = replace(self.decoder, lora=Lora.read(folder, self.decoder.weights))
        return self._adapted[adapter]

    def compute(self, tokens: Tokens, adapter: str | None, forced: Routing) -> TargetPass:
        decoder = self.adapted(adapter)
        context = decoder.begin(len(tokens), forced)
        states = [decoder.embed(decoder.ids(tokens))]
        for index in range(decoder.arch.depth):
            states.append(decoder.layer(index, states[-1], context))
        states.append(decoder.norm("norm", states[-1]))
        return _OwnPass(tuple(states), partial(decoder.kv, context), context.router, context.size, context)

    def decode(self, prompt: Tokens, adapter: str | None) -> Generator[Tensor, int, None]:
        decoder, prefill = self.adapted(adapter), self.read(prompt, adapter, None)
        assert isinstance(prefill, _OwnPass)
        hidden, context = prefill.states[-1], prefill.context
        while True:
            token = yield decoder.logits(hidden[-1])
            position = len(context.positions)
            context = decoder.extend(context, decoder.ids([position]), context.everything(1, position + 1))
            hidden = decoder.run(decoder.embed(decoder.ids([token])), context)

    @torch.inference_mode()
    def stream(self, sequences: Collection[Tokens], taps: Collection[int]) -> None:
        """Computes and keeps the states with one layer in memory at a time."""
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
