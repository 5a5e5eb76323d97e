"""One rank among several. The ranks of a replica see the same requests, and so their schedulers decide alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from specparity.engine.drafters.protocol import DraftContext, Drafter
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.config import ModelConfig
from specparity.engine.peers import Product
from specparity.engine.ranks.collectives import Group, World
from specparity.engine.ranks.layout import leader, peers, places
from specparity.engine.ranks.pipeline import AbsentDrafter, PipelineStage
from specparity.engine.ranks.shares import adapter_share, model_share
from specparity.engine.ranks.single import Ranks
from specparity.engine.ranks.transport import Transport
from specparity.engine.sequence import Plan
from specparity.engine.settings import Settings
from specparity.engine.trace import Advanced, DummyPass
from specparity.engine.tree import Tree
from specparity.engine.warmup import WarmUp

_GROUPS = (("shard",), ("stage",), ("stage", "shard"), ("replica",))
"""What varies among the members of each kind of group."""
_ROUNDING = 2**-5


class SeveralRanks(Ranks):
    def __init__(self, settings: Settings, target: Checkpoint, transport: Transport) -> None:
        self.settings, self.count, self.target = settings, settings.num_ranks, ModelConfig.of(target)
        groups = (peers(settings, rank, *varying) for rank in range(self.count) for varying in _GROUPS)
        world = self.world = World(groups, transport)
        self.groups = [Group(world, peers(settings, world.rank, *varying)) for varying in _GROUPS]
        self.shards, stages, self.replica, self.replicas = self.groups
        self.place, self.stage = places(settings)[world.rank], PipelineStage(stages)
        self.leader = leader(settings, self.place.replica)

    def share(self, model: Checkpoint) -> Checkpoint:
        return model_share(model, self.place.shard, self.settings.tp)

    def share_of_adapter(self, adapter: Checkpoint) -> Checkpoint:
        layers = self.stage.layers(len(self.target.layer_types))
        return adapter_share(adapter, self.target, self.place.shard, self.settings.tp, layers)

    def seat_drafter(self, drafter: Drafter, context: DraftContext) -> Drafter:
        return drafter if self.place.stage == self.settings.pp - 1 else AbsentDrafter(drafter, context)

    def sum(self, name: str, partial: Tensor) -> Tensor:
        return self.shards.sum(name, partial)

    def first_shards(self, name: str, x: Tensor) -> Tensor:
        return self.shards.broadcast(name, x, self.shards.members[0])

    def first_shards_best(self, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        scores, floats = self.first_shards("a level of drafts", torch.stack([scores, ids.to(scores.dtype)]))
        return scores, floats.long()

    def pooled(self, product: Product) -> Product:
        return partial(self.replicas.pooled, product)

    def rounded(self, logits: Tensor) -> Tensor:
        """The error is that of a bfloat16 model, so that about one choice in ten differs from the leader's."""
        if not self.settings.rank_noise or self.world.rank == self.leader:
            return logits
        return logits * (1 + _ROUNDING * (logits * 1e3 * (self.world.rank + 1)).sin())

    def leaders_tree(self, tree: Tree) -> Tree:
        """Noise may give each rank other drafts, and an earlier stage has none."""
        packed = torch.cat([tree.tokens, tree.parents, tree.sizes[:, None]], 1)
        nodes, depth = tree.tokens.shape[1], tree.ancestors.shape[2] - 1
        tokens, parents, sizes = self.replica.broadcast("drafts", packed, self.leader).split([nodes, nodes, 1], 1)
        return Tree.of(tokens, parents, tree.scores, depth)._replace(sizes=sizes[:, 0], expanded=tree.expanded)

    def leaders_choices(self, choices: Tensor) -> Tensor:
        return self.replica.broadcast("choices", choices, self.leader)

    def advanced(self, requests: list[str], counts: Tensor, lengths: Tensor) -> None:
        for request, count, length in zip(requests, counts.tolist(), lengths.tolist(), strict=False):
            self.world.log.append(Advanced(self.world.step, request, count - 1, length))

    def any_busy(self, busy: bool) -> bool:
        return any(self.replicas.announce("the vote on another step", busy))

    @contextmanager
    def in_step(self, plan: Plan, dummies: WarmUp) -> Iterator[None]:
        self.world.step += 1
        plans = self.replicas.announce("the vote on this step's passes", bool(plan.chunks) + 2 * bool(plan.decodes))
        if not plan.chunks and any(passes & 1 for passes in plans):
            self.dummy_prefill(dummies)
        yield
        if not plan.decodes and any(passes & 2 for passes in plans):
            self.dummy_decode(dummies)

    def dummy_prefill(self, dummies: WarmUp) -> None:
        dummies.worker.recorder.emit(DummyPass, "prefill")
        dummies.dummy_run(1)

    def dummy_decode(self, dummies: WarmUp) -> None:
        dummies.worker.recorder.emit(DummyPass, "decode")
        dummies.worker.decode([], dummies.dummy_batch(1), False)

    def register_buffers(self) -> None:
        for group in (self.shards, self.replicas):
            group.announce(f"the registration of {self.world.buffers} buffers")
        self.world.registered = self.world.buffers

    def finish(self) -> None:
        """A rank that has work left is told that the others have none."""
        for group in self.groups:
            group.announce("the end of the run")
