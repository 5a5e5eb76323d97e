"""What a forward pass exchanges with the other ranks. These are the forms for a rank that is alone, and do nothing."""

from collections.abc import Callable

from torch import Tensor

from specparity.engine.tree import Tree

Product = Callable[[Tensor, Tensor], Tensor]


class Stage:
    """The layers of a model that one rank runs. A stream is the residual before the first layer and after each."""

    def layers(self, depth: int) -> range:
        return range(depth)

    def receive(self, embedded: Tensor, depth: int) -> list[Tensor]:
        return [embedded]

    def send(self, stream: list[Tensor], depth: int) -> list[Tensor]:
        return stream


class Peers:
    """The other ranks, as layers, drafters and graphs see them. `ranks/` has the forms that communicate."""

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

    def advanced(self, requests: list[str], counts: Tensor, lengths: Tensor) -> None:
        """Notes how many tokens each request gained on this rank's device, and how long it is there."""

    def register_buffers(self) -> None:
        """Makes the buffers of the collectives in captured graphs usable."""
