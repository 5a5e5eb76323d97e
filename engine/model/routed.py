"""Layers that make a discrete choice for each token: routed experts, and attention behind an indexer."""

from dataclasses import replace

import torch
from torch import Tensor

from specparity.engine.model.layers import Attention, Linear, Loader, Pass
from specparity.engine.ranking import best
from specparity.kernels.interface import Layout


class Experts:
    """Every expert runs on every row and the unchosen ones get no weight, which keeps shapes static."""

    def __init__(self, loader: Loader, prefix: str) -> None:
        checkpoint, hidden = loader.checkpoint, loader.config.hidden
        count, inner = checkpoint.size("num_experts"), checkpoint.size("moe_intermediate_size")
        experts = [f"{prefix}.experts.{n}" for n in range(count)]
        self.runtime, self.chosen = loader.runtime, checkpoint.size("num_experts_per_tok")
        self.router = loader.linear(f"{prefix}.gate", count, hidden)
        parts = {f"{expert}.{part}": inner for part in ("gate_proj", "up_proj") for expert in experts}
        self.gate_up = Linear(loader, parts, hidden)
        self.down = checkpoint.joined(self.runtime, {f"{e}.down_proj.weight": (hidden, inner) for e in experts}, dim=1)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        kernels, ranks, logits = self.runtime.kernels, self.runtime.ranks, self.router(x)
        top, experts = best(logits, self.chosen)
        current.routing.append(experts.sort().values)
        shares = kernels.log_softmax(top.contiguous()).exp().to(x.dtype)
        weights = torch.zeros_like(logits).scatter(1, experts, shares)
        inner = kernels.swiglu(self.gate_up(x)).unflatten(1, (weights.shape[1], -1)) * weights[..., None]
        return ranks.sum("experts", ranks.pooled(kernels.linear)(inner.flatten(1), self.down))


class IndexedAttention(Attention):
    """Attends only to the positions that a small indexer scores highest."""

    def __init__(self, loader: Loader, prefix: str, index: int) -> None:
        super().__init__(loader, prefix, index)
        self.chosen, self.dim = loader.checkpoint.size("index_topk"), loader.checkpoint.size("index_dim")
        self.indexer = loader.linear(f"{prefix}.indexer", self.dim, loader.config.hidden)

    def visible(self, x: Tensor, current: Pass) -> Layout:
        layout = current.rows.layout
        stored = self._stored_at(layout)
        slots = layout.slots[current.rows.span.owners[:, None], stored.clamp(min=0)]
        keys = current.cache.layers[self.index][0][:, 0, -self.dim :][slots]
        # Added one channel at a time: a reduction's order could change with the shape.
        first, *rest = (keys.to(self.runtime.wide) * self.indexer(x)[:, None]).unbind(-1)
        # The indexer reads the first KV head, which only the first shard is sure to have.
        scores = self.runtime.ranks.first_shards("index scores", sum(rest, first)).where(stored >= 0, -torch.inf)
        positions = scores.sort(dim=1, descending=True, stable=True).indices[:, : self.chosen].sort().values
        tail = stored.gather(1, positions)
        current.routing.append(positions.where(tail >= 0, -1))
        return replace(layout, prefix_lens=torch.zeros_like(layout.prefix_lens), tail=tail)

    def _stored_at(self, layout: Layout) -> Tensor:
        """[T, L]: where in its request's table each row finds the key of each position, or -1."""
        positions = self.runtime.arange(max(layout.slots.shape[1], self.chosen))
        beyond = positions - layout.prefix_lens[:, None]
        if layout.tail is None:
            return positions.where(beyond < 0, -1)
        width = layout.tail.shape[1]
        return positions.where(beyond < 0, layout.tail.gather(1, beyond.clamp(0, width - 1)).where(beyond < width, -1))
