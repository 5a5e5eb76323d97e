"""The target's correct logits, KV, logprobs and greedy output for a request."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from specparity.engine.errors import insist
from specparity.engine.requests import SHAPING, Request, Tokens, parameters_set
from specparity.harness.core.protocol import Scores
from specparity.harness.oracle.architecture import own_code_reads
from specparity.harness.oracle.checkpoint import MAX_SIZE, CheckpointConfig
from specparity.harness.oracle.drafting import DraftOracle
from specparity.harness.oracle.memo import Memo
from specparity.harness.oracle.routing import top_k
from specparity.harness.oracle.rules import Rules
from specparity.harness.oracle.target import OwnTarget, Routing, Target, frozen, open_model
from specparity.harness.oracle.transformers_target import TransformersTarget, text_section

if TYPE_CHECKING:
    from specparity.engine.trace import Array

WHOLE_VOCABULARY, BEST = 1024, 256
"""Scores list every token of a vocabulary up to the first size, and otherwise this many of the best."""


@dataclass(frozen=True)
class Reading:
    logits: Array
    """[tokens, vocab]"""
    kv: Array | None
    """[attention layers, 2, tokens, kv_heads, head_dim]. None if the layers' caches have no common shape."""
    routing: Routing | None
    """A row for each token: in layer order, the experts and positions that it used."""
    routing_regret: Array
    """[tokens]: how far the worst forced choice lies below one that was passed over. Infinite if it is impossible."""
    routing_margin: Array
    """[tokens]: the smallest gap between an expert or position that the oracle chose and one that it did not."""


class Oracle:
    """An `adapter` is the name of a folder under `adapters`, or else the path of a PEFT folder.

    A `routing` forces the experts and indexer positions of as many leading tokens as it has rows.
    """

    def __init__(
        self,
        target: Path,
        dtype: str = "float64",
        adapters: Path | None = None,
        device: str = "cpu",
        penalty_conventions: frozenset[str] = frozenset(),
    ) -> None:
        insist(dtype in ("float64", "float32"), f"the oracle runs in float64 or float32, not in {dtype}")
        config, number = CheckpointConfig.read(target / "config.json"), getattr(torch, dtype)
        self.target: Target = (
            OwnTarget(open_model(target, number, device), adapters)
            if own_code_reads(config)
            else TransformersTarget(config, number, device)
        )
        self.vocab_size = self.target.decoder.arch.vocab_size
        self.eos_tokens = _eos_tokens(target)
        self._penalty_conventions = penalty_conventions
        self._scores: Memo[Scores] = Memo(megabytes=64)
        self._outputs: Memo[Tokens] = Memo(megabytes=8)
        self._drafters: dict[Hashable, DraftOracle] = {}

    @torch.inference_mode()
    def read(self, tokens: Tokens, adapter: str | None = None, routing: Routing | None = None) -> Reading:
        decoder, done = self.target.decoder, self.target.read(tokens, adapter, routing)
        router, kv = done.router, done.kv()
        return Reading(
            logits=frozen(decoder.logits(done.states[-1])),
            kv=None if kv is None else frozen(kv),
            routing=tuple(map(tuple, router.choices.tolist())) if decoder.arch.routing_width else None,
            routing_regret=frozen(router.regret),
            routing_margin=frozen(router.margin),
        )

    @torch.inference_mode()
    def recurrent_states(self, tokens: Tokens) -> Array | None:
        states = self.target.recurrent_states(tokens)
        return None if states is None else frozen(states)

    @torch.inference_mode()
    def score(self, request: Request, tokens: Tokens, adapter: str | None, routing: Routing | None = None) -> Scores:
        """The logprobs before each of the output `tokens`. One that the constraint forbids keeps its raw logprob."""
        key = (_question(request), tokens, adapter, routing)
        if known := self._scores.get(key):
            return known
        self.target.check(tokens)
        hidden = self.target.state(-1, request.prompt + tokens[:-1], adapter, routing)
        logits = self.target.decoder.logits(hidden[len(request.prompt) - 1 :][: len(tokens)])
        raw = logprobs = logits.log_softmax(1)
        rules = Rules(request, self.vocab_size, logits, self._penalty_conventions)
        if parameters_set(request, SHAPING):
            for row, token in zip(logits, tokens, strict=True):
                row.copy_(rules.apply(row))
                rules.advance(token)
            logprobs = logits.log_softmax(1)
        if self.vocab_size <= WHOLE_VOCABULARY:
            ids = logprobs.argsort(dim=1, descending=True, stable=True)
        else:
            best, _ = top_k(logprobs, BEST)
            ids = best.gather(1, logprobs.gather(1, best).argsort(dim=1, descending=True, stable=True))
        scores = Scores(frozen(ids), frozen(logprobs.gather(1, ids)), frozen(raw.gather(1, ids)))
        return self._scores.put(key, scores, 3 * ids.nbytes + 8 * len(request.prompt))

    @torch.inference_mode()
    def generate(self, request: Request, adapter: str | None) -> Tokens:
        """Greedy. Only the length and EOS end it: stop tokens and stop strings are the caller's to apply."""
        key = (_question(request), request.max_new_tokens, request.ignore_eos, adapter)
        if known := self._outputs.get(key):
            return known
        steps = self.target.decode(request.prompt, adapter)
        logits = next(steps)
        rules = Rules(request, self.vocab_size, logits, self._penalty_conventions)
        output: list[int] = []
        while True:
            token = int(rules.apply(logits).argmax())
            rules.advance(token)
            output.append(token)
            if len(output) == request.max_new_tokens or (token in self.eos_tokens and not request.ignore_eos):
                return self._outputs.put(key, tuple(output), 40 * (len(request.prompt) + len(output)))
            logits = steps.send(token)

    def drafter(self, kind: str, folder: Path | None, conventions: frozenset[str] = frozenset()) -> DraftOracle:
        """`conventions` are an engine's `EngineInfo.head_conventions`."""
        if (key := (kind, folder, conventions)) not in self._drafters:
            self._drafters[key] = DraftOracle(kind, folder, self.target, conventions)
        return self._drafters[key]


def _question(request: Request) -> Hashable:
    """The part of a request that its logprobs depend on."""
    return request.prompt, *parameters_set(request, SHAPING).items()


def _eos_tokens(folder: Path) -> Tokens:
    paths = [path for path in (folder / "config.json", folder / "generation_config.json") if path.is_file()]
    configs = [one for config in map(CheckpointConfig.read, paths) for one in (config, text_section(config))]
    return tuple(sorted({token for config in configs for token in config.indices("eos_token_id", MAX_SIZE)}))
