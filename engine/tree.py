"""Draft trees on the device, and the walk that accepts a path of them."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from specparity.engine.ranking import take


class Tree(NamedTuple):
    """N nodes for each of B requests. Node 0 is the root, and a parent comes before its children."""

    tokens: Tensor
    """[B, N]"""
    parents: Tensor
    """[B, N]. The root is its own."""
    ancestors: Tensor
    """[B, N, S + 1]: the nodes from the root down to each node itself, then -1."""
    scores: Tensor
    """[B, N]: the drafter's log probability of each node's path."""
    sizes: Tensor
    """[B]: nodes from here on are filler."""
    expanded: Tensor
    """[B, E, S]: the token paths whose children were scored, filled with -1."""

    @classmethod
    def of(cls, tokens: Tensor, parents: Tensor, scores: Tensor, depth: int) -> "Tree":
        batch, nodes = tokens.shape
        hops = [torch.arange(nodes, device=tokens.device).expand(batch, -1)]
        for _ in range(depth):
            hops.append(parents.gather(1, hops[-1]))
        upward = torch.stack(hops, -1)
        above = (upward > 0).sum(-1, keepdim=True) - torch.arange(depth + 1, device=tokens.device)
        ancestors = upward.gather(2, above.clamp(0, depth)).where(above >= 0, -1)
        return cls(
            tokens, parents, ancestors, scores, tokens.new_full((batch,), nodes), tokens.new_empty(batch, 0, depth)
        )

    @classmethod
    def chain(cls, roots: Tensor, drafts: Tensor, logprobs: Tensor) -> "Tree":
        """`roots` [B, 1], followed by `drafts` [B, S] with their `logprobs`."""
        batch, depth = drafts.shape
        parents = torch.arange(-1, depth, device=roots.device).clamp(min=0).expand(batch, -1)
        # On a GPU, `cumsum` adds in an order that depends on the batch's size.
        scores = torch.stack([*accumulate(logprobs.unbind(1), initial=logprobs.new_zeros(batch))], 1)
        return cls.of(torch.cat([roots, drafts], 1), parents, scores, depth)

    @classmethod
    def root(cls, roots: Tensor) -> "Tree":
        zeros = torch.zeros_like(roots)
        return cls(roots, zeros, zeros[..., None], zeros.float(), zeros[:, 0] + 1, zeros[:, :0, None])

    @property
    def depths(self) -> Tensor:
        return (self.ancestors >= 0).sum(-1) - 1

    @property
    def drafts(self) -> Tensor:
        """[B, N]: whether a node is a draft, and so neither the root nor filler."""
        nodes = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return (nodes > 0) & (nodes < self.sizes[:, None])


class Accepted(NamedTuple):
    path: Tensor
    """[B, S + 1]: the accepted nodes from the root down. The last one repeats."""
    accept_length: Tensor
    """[B]: how many of them are drafts."""


def accept(tree: Tree, choices: Tensor) -> Accepted:
    """Walks down while a child equals the target's choice [B, N] at its parent."""
    if tree.ancestors.shape[-1] == 1:  # Without a drafter, the walk's many small kernels would slow every step.
        return Accepted(tree.parents, tree.parents[:, 0])
    agrees = tree.drafts & (tree.tokens == choices.gather(1, tree.parents))
    below_root = tree.ancestors[..., 1:]
    reached = (take(agrees, below_root.clamp(min=0)) | (below_root < 0)).all(-1)
    accept_length, last = (tree.depths * reached).max(1)
    path = take(tree.ancestors, last)
    return Accepted(path.where(path >= 0, last[:, None]), accept_length)


def compact(per_node: Tensor, accepted: Accepted) -> Tensor:
    """[B, N, ...] to [B, S + 1, ...], with the accepted nodes at the front."""
    return per_node if accepted.path.shape[1] == 1 else take(per_node, accepted.path)


def bonus_tokens(choices: Tensor, accepted: Accepted) -> Tensor:
    """[B]: the target's choice at the last accepted node."""
    return take(choices, take(accepted.path, accepted.accept_length))


def committed_tokens(tree: Tree, choices: Tensor, accepted: Accepted) -> Tensor:
    """[B, S + 1]: the accepted drafts, the bonus token, then leftovers."""
    if accepted.path.shape[1] == 1:
        return choices
    drafts = compact(tree.tokens, accepted).roll(-1, 1)
    return drafts.scatter(1, accepted.accept_length[:, None], bonus_tokens(choices, accepted)[:, None])
