"""Pipeline stages: each runs some of the target's layers, and only the last has the drafter."""

from dataclasses import replace

import torch
from torch import Tensor

from specparity.engine.drafters.protocol import DraftContext, Drafter
from specparity.engine.model.storage import KVCache
from specparity.engine.peers import Stage
from specparity.engine.ranks.collectives import Group
from specparity.engine.ranks.layout import stage_layers
from specparity.engine.rows import Batch, Span
from specparity.engine.tree import Tree


class PipelineStage(Stage):
    """A stage hands on its whole stream, because the drafter may read the output of any layer."""

    def __init__(self, group: Group) -> None:
        self.group, self.number, self.stages = group, group.index, len(group.members)

    def layers(self, depth: int) -> range:
        return stage_layers(self.number, self.stages, depth)

    def hand_over(self, sender: int, stream: list[Tensor], depth: int) -> list[Tensor]:
        """Every stage takes part in every hand-over, so that all issue the same collectives."""
        length = stage_layers(sender, self.stages, depth).stop + 1
        padded = torch.stack([*stream, *stream[-1:] * (length - len(stream))])
        return list(self.group.broadcast("hidden states", padded, self.group.members[sender]).unbind())

    def receive(self, embedded: Tensor, depth: int) -> list[Tensor]:
        stream = [embedded]
        for sender in range(self.number):
            stream = self.hand_over(sender, stream, depth)
        return stream

    def send(self, stream: list[Tensor], depth: int) -> list[Tensor]:
        """Before the last stage, what this returns has the right shapes and no meaning."""
        for sender in range(self.number, self.stages - 1):
            stream = self.hand_over(sender, stream, depth)
        return [*stream, *stream[-1:] * (depth + 1 - len(stream))]


class AbsentDrafter:
    """Stands in before the last stage, so that every stage reserves and publishes the same draft pages."""

    def __init__(self, drafter: Drafter, context: DraftContext) -> None:
        self.taps, self.shifted, self.extra_rows = drafter.taps, drafter.shifted, drafter.extra_rows
        self.shape = context.shape
        self.cache: KVCache | None = None
        if drafter.cache:
            no_layers = replace(context.loader().config, layer_types=())
            self.cache = KVCache(context.runtime, no_layers, context.limits.pool_slots)

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        return span.offsets[:, None]

    def draft(self, batch: Batch) -> Tree:
        blank = batch.seats.new_zeros(len(batch.seats), self.shape.num_draft_tokens)
        return Tree.of(blank, blank, blank.float(), self.shape.num_steps)
