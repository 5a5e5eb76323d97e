"""Where an engine meets its other ranks. These are the forms for a rank that is alone, and do nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from specparity.engine.drafters.protocol import DraftContext, Drafter
    from specparity.engine.model.checkpoint import Checkpoint
    from specparity.engine.sequence import Plan, Sequence
    from specparity.engine.tree import Tree
    from specparity.engine.warmup import WarmUp

Product = Callable[[Tensor, Tensor], Tensor]


class Stage:
    """The layers of a model that one rank runs. A stream is the residual before the first layer and after each."""

    def layers(self, depth: int) -> range:
        return range(depth)

    def receive(self, embedded: Tensor, depth: int) -> list[Tensor]:
        return [embedded]

    def send(self, stream: list[Tensor], depth: int) -> list[Tensor]:
        return stream


class Ranks:
    count = 1
    stage = Stage()
    """Of the target."""

    def share(self, model: Checkpoint) -> Checkpoint:
        return model

    def share_of_adapter(self, adapter: Checkpoint) -> Checkpoint:
        return adapter

    def seat_drafter(self, drafter: Drafter, context: DraftContext) -> Drafter:
        return drafter

    def sum(self, name: str, partial: Tensor) -> Tensor:
        """Adds up what the shards of a layer computed."""
        return partial

    def first_shards(self, name: str, x: Tensor) -> Tensor:
        """The value that the first shard has, on every shard."""
        return x

    def first_shards_best(self, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The first shard's drafts of one level. Shards that fed different tokens would add up unrelated parts."""
        return scores, ids

    def pooled(self, product: Product) -> Product:
        """The same product, computed by all replicas over the rows of all."""
        return product

    def rounded(self, logits: Tensor) -> Tensor:
        """The logits as this rank's arithmetic gives them."""
        return logits

    def leaders_tree(self, tree: Tree) -> Tree:
        """All ranks of a replica verify the tree that its leader drafted."""
        return tree

    def leaders_choices(self, choices: Tensor) -> Tensor:
        """All ranks of a replica commit the tokens that its leader chose or drew."""
        return choices

    def advanced(self, sequences: list[Sequence], counts: Tensor, lengths: Tensor) -> None:
        """Notes how many tokens each request gained on this rank's device, and how long it is there."""

    def any_busy(self, busy: bool) -> bool:
        return busy

    def in_step(self, plan: Plan, dummies: WarmUp) -> AbstractContextManager[None]:
        """Surrounds a launch with the dummy passes that keep this replica in step with the others."""
        return nullcontext()

    def register_buffers(self) -> None:
        """Makes the buffers of the collectives in captured graphs usable."""
