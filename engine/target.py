"""The target model with all that it keeps: KV, routing choices, recurrent states and adapters."""

import torch
from torch import Tensor

from specparity.engine.limits import Limits
from specparity.engine.model.llama import Llama, PerToken
from specparity.engine.model.lora import LoraSlots
from specparity.engine.model.storage import KVCache, StateCache
from specparity.engine.rows import Batch, Rows, Span, tree_rows
from specparity.engine.settings import Settings
from specparity.engine.tree import Accepted, Tree


class Target:
    def __init__(self, model: Llama, settings: Settings, limits: Limits, taps: tuple[int, ...]) -> None:
        self.model, self.runtime, self.taps = model, model.runtime, taps
        self.cache = KVCache(self.runtime, model.config, limits.pool_slots)
        self.routing = self.runtime.zeros(limits.pool_slots, model.routing_width)
        """By cache slot, so that a reused prefix brings its choices along."""
        self.loras = LoraSlots(self.runtime, model.adaptable, settings.max_loras or 0, settings.max_lora_rank)
        interval = settings.state_interval
        self.states: StateCache | None = None
        if model.recurrent:
            pages = limits.pool_tokens // interval + 1
            self.states = StateCache(self.runtime, model.state_width, limits.seats, pages, interval)

    def forward(self, lora: bool, batch: Batch, tokens: Tensor, rows: Rows) -> PerToken:
        adapters = self.loras.rows(batch.adapters, rows.span.owners) if lora else None
        states = self.states.current[batch.seats] if self.states else None
        return self.model.forward(tokens, rows, self.cache, self.taps, adapters, states)

    def verify(self, lora: bool, batch: Batch, tree: Tree) -> tuple[Tensor, PerToken]:
        """Logits and all else for every node, as [B, N, ...]. Node n's KV goes to position `lengths + n`."""
        shape = tree.tokens.shape
        rows = tree_rows(Span.uniform(self.runtime, batch, shape[1]), batch.lengths, batch.target_slots, tree.ancestors)
        nodes = self.forward(lora, batch, tree.tokens.flatten(), rows)
        return self.model.head(nodes.hidden).unflatten(0, shape), PerToken(*(x.unflatten(0, shape) for x in nodes))

    def move_kv(self, batch: Batch, accepted: Accepted) -> None:
        """Brings the accepted nodes' KV to their own positions."""
        places = torch.arange(accepted.path.shape[1], device=self.runtime.device).expand_as(accepted.path)
        sources, destinations = (
            batch.target_slots.gather(1, batch.lengths[:, None] + x) for x in (accepted.path, places)
        )
        self.cache.move(sources.flatten(), destinations.flatten())

    def keep(self, batch: Batch, span: Span, committed: PerToken, last: Tensor) -> None:
        """Stores the side outputs [T, ...] of each request's rows up to offset `last`."""
        if not self.states and not self.model.routing_width:
            return
        positions, real = batch.lengths[span.owners] + span.offsets, span.offsets <= last[span.owners]
        if self.model.routing_width:
            self.routing.index_copy_(0, batch.target_slots[span.owners, positions] * real, committed.routing)
        if self.states:
            self.states.advance(batch.seats, committed.states[span.row(last)])
            self.states.save(batch.state_slots[span.owners, positions] * real, committed.states)
