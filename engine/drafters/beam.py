"""Growing a tree level by level, for drafters that predict one token at a time."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.model.config import ModelConfig
from specparity.engine.model.storage import KVCache
from specparity.engine.ranking import best, take
from specparity.engine.rows import Batch, Rows, Span, tree_rows
from specparity.engine.tree import Tree


class Level(NamedTuple):
    """The candidates of one depth, [B, count] each. All levels' candidates are numbered in a row, from the root's 0."""

    tokens: Tensor
    scores: Tensor
    parents: Tensor


class Lanes(NamedTuple):
    """The nodes being expanded, [B, k, ...] each."""

    numbers: Tensor
    scores: Tensor
    states: Tensor
    paths: Tensor
    """Tokens below the root."""
    history: Tensor
    """Where the KV of each of those tokens is stored."""


def follow(lanes: Lanes, parents: Tensor) -> Lanes:
    """Each surviving node takes over what the lane of its parent [B, k] had."""
    return Lanes(*(take(field, parents) for field in lanes))


def prune(levels: list[Level], nodes: int) -> Tree:
    """Keeps the best paths. A child never outscores its parent, and the stable order breaks their tie."""
    tokens, scores, parents = (torch.cat(fields, 1) for fields in zip(*levels, strict=True))
    # A NaN would outrank the root, and no draft may change the output.
    kept = best(scores.nan_to_num(torch.finfo(scores.dtype).min), nodes)[1].sort().values
    places = torch.zeros_like(tokens).scatter(1, kept, torch.arange(nodes, device=kept.device).expand_as(kept))
    parents = places.gather(1, parents.gather(1, kept))
    return Tree.of(tokens.gather(1, kept), parents, scores.gather(1, kept), len(levels) - 1)


class BeamDrafter(ABC):
    """Keeps for each seat the state that predicts the root's children, which `extend` must set."""

    shifted: bool
    extra_rows = 1

    def __init__(self, context: DraftContext, config: ModelConfig) -> None:
        self.runtime, self.shape = context.runtime, context.shape
        self.cache = KVCache(self.runtime, config, context.limits.pool_slots)
        self.seeds = self.runtime.unwritten(context.limits.seats, config.hidden)

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, rows: Rows) -> Tensor:
        """The states [T, hidden] that follow from feeding `tokens` [T] after their parents' `states`."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def target_ids(self, ids: Tensor) -> Tensor:
        return ids

    def children(self, lanes: Lanes) -> Level:
        batch, topk = len(lanes.scores), self.shape.topk
        logprobs = self.runtime.kernels.log_softmax(self.logits(lanes.states.flatten(0, 1)))
        logprobs, ids = self.runtime.ranks.first_shards_best(*best(logprobs, topk))
        scores = lanes.scores[..., None] + logprobs.unflatten(0, (batch, -1))
        parents = lanes.numbers[..., None].expand_as(scores)
        return Level(self.target_ids(ids).reshape(batch, -1), scores.flatten(1), parents.flatten(1))

    def expand(self, batch: Batch, lanes: Lanes, levels: list[Level]) -> Lanes:
        """Feeds the best nodes of the last level."""
        topk, level = self.shape.topk, levels[-1]
        scores, picks = best(level.scores, topk)
        tokens = level.tokens.gather(1, picks)
        before = follow(lanes, picks // topk)
        stored = self.runtime.arange(topk) + (len(levels) - 2) * topk
        history = torch.cat([before.history, stored.expand_as(picks)[..., None]], -1)
        starts = batch.lengths + (0 if self.shifted else 1)
        rows = tree_rows(Span.uniform(self.runtime, batch, topk), starts, batch.draft_slots, history)
        states = self.forward(tokens.flatten(), before.states.flatten(0, 1), rows).unflatten(0, (-1, topk))
        numbers = picks + sum(earlier.tokens.shape[1] for earlier in levels[:-1])
        return Lanes(numbers, scores, states, torch.cat([before.paths, tokens[..., None]], -1), history)

    def draft(self, batch: Batch) -> Tree:
        roots, steps = batch.roots, self.shape.num_steps
        zero, nothing = torch.zeros_like(roots), roots.new_empty(len(roots), 1, 0)
        lanes = Lanes(zero, zero.to(self.runtime.wide), self.seeds[batch.seats][:, None], nothing, nothing)
        levels = [Level(roots, lanes.scores, zero), self.children(lanes)]
        expanded = [roots.new_empty(len(roots), 0, steps)]
        for depth in range(1, steps):
            lanes = self.expand(batch, lanes, levels)
            levels.append(self.children(lanes))
            expanded.append(F.pad(lanes.paths, (0, steps - depth), value=-1))
        return prune(levels, self.shape.num_draft_tokens)._replace(expanded=torch.cat(expanded, 1))
