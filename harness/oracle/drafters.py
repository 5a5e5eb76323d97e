"""The drafters. With t_0..t_n committed, the root t_n is at position n and the target has read the n tokens before."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import TreeShape
from specparity.harness.oracle.cuts import cut
from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.tree import Growth

States = Callable[[int], Tensor]
"""The target's states for the n tokens: by layer its input, then the last output. At -1 that after the final norm."""


@dataclass(frozen=True)
class DraftPass:
    """A drafter's pass over the committed tokens."""

    context: Context
    states: Tensor


@dataclass(frozen=True)
class Drafter(ABC):
    net: Decoder
    target: Decoder

    shifted = False
    """Slot i holds token i + 1."""

    @property
    def taps(self) -> tuple[int, ...]:
        """Which of the target's states it reads."""
        return ()

    @abstractmethod
    def commit(self, tokens: Tensor, states: States) -> DraftPass: ...

    @abstractmethod
    def grow(self, stream: DraftPass, trees: list[Growth], shape: TreeShape) -> None:
        """Grow the trees of several roots together. A mask keeps each row to its own root's past."""

    def embed(self, tokens: Tensor) -> Tensor:
        return (self.net if "embed_tokens.weight" in self.net.weights else self.target).embed(tokens)

    def logits(self, states: Tensor) -> Tensor:
        return (self.net if "lm_head.weight" in self.net.weights else self.target).logits(states)

    def tokens(self, columns: int) -> Tensor:
        """The target's token for each column of the logits, in ascending order."""
        return torch.arange(columns, device=self.net.weights.device)

    def branch(self, nodes: list[tuple[Growth, Tokens]], states: Tensor, topk: int) -> list[list[Tokens]]:
        """Give each node its `topk` children."""
        logprobs = self.logits(states).log_softmax(1)
        insist(topk <= logprobs.shape[1], f"topk={topk} is more than the drafter's {logprobs.shape[1]} tokens")
        tokens, leaning = self.tokens(logprobs.shape[1]), logprobs
        wishes = [(row, token) for row, (tree, path) in enumerate(nodes) for token in tree.preferred(path)]
        if wishes:
            rows, wished = torch.tensor(wishes, device=tokens.device).T.contiguous()
            columns = torch.searchsorted(tokens, wished).clamp(max=len(tokens) - 1)
            known = tokens[columns] == wished
            leaning = logprobs.clone()
            leaning[rows[known], columns[known]] += nodes[0][0].slack
        best, leads = cut(leaning, topk)
        found = zip(nodes, tokens[best].tolist(), logprobs.gather(1, best).tolist(), leads.tolist(), strict=True)
        return [tree.branch(path, *children) for (tree, path), *children in found]


class Stepwise(Drafter):
    """Drafts a level a pass."""

    @property
    def taps(self) -> tuple[int, ...]:
        return (-1,) if self.shifted else ()

    @abstractmethod
    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        """The rows' states, which give their logits and are their children's features."""

    def features(self, states: States) -> Tensor:
        return states(-1) if self.shifted else torch.empty(0)

    def commit(self, tokens: Tensor, states: States) -> DraftPass:
        fed = tokens[1:] if self.shifted else tokens
        context = self.net.begin(len(fed))
        return DraftPass(context, self.feed(fed, self.features(states), context))

    def grow(self, stream: DraftPass, trees: list[Growth], shape: TreeShape) -> None:
        context, topk = stream.context, shape.topk
        positions = self.net.ids([tree.root - self.shifted for tree in trees])
        states, sight = stream.states[positions], context.positions <= positions[:, None]
        nodes: list[tuple[Growth, Tokens]] = [(tree, ()) for tree in trees]
        for _ in range(shape.num_steps - 1):
            rows = {node: row for row, node in enumerate(nodes)}
            levels: dict[Growth, list[Tokens]] = {tree: [] for tree in trees}
            for (tree, _), children in zip(nodes, self.branch(nodes, states, topk), strict=True):
                levels[tree] += children
            nodes = [(tree, path) for tree in trees for path in tree.beam(levels[tree], topk)]
            parents = self.net.ids([rows[tree, path[:-1]] for tree, path in nodes])
            positions = positions[parents] + 1
            sight = torch.cat((sight[parents], sight.new_ones(len(nodes)).diag()), 1)
            context = self.net.extend(context, positions, sight)
            states = self.feed(self.net.ids([path[-1] for _, path in nodes]), states[parents], context)
        self.branch(nodes, states, topk)


class Eagle(Stepwise):
    shifted = True

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        x = self.net.project("fc", torch.cat((self.embed(tokens), features), 1))
        x = self.net.feed_forward(0, x + self.net.attention(0, x, context), context)
        for index in range(1, self.net.arch.depth):
            x = self.net.layer(index, x, context)
        return x


@dataclass(frozen=True)
class Eagle3(Stepwise):
    layers: tuple[int, ...]
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool

    shifted = True

    @property
    def taps(self) -> tuple[int, ...]:
        return self.layers

    def features(self, states: States) -> Tensor:
        joined = torch.cat([states(layer) for layer in self.layers], 1)
        if self.norm_before_fc:
            joined = self.net.norm("input_norm", joined)
        if self.fc_norm:
            parts = joined.chunk(len(self.layers), 1)
            joined = torch.cat([self.net.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)], 1)
        return self.net.project("fc", joined)

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        normed = self.net.norm("layers.0.hidden_norm", features)
        joined = torch.cat((self.net.norm("layers.0.input_layernorm", self.embed(tokens)), normed), 1)
        x = (normed if self.norm_before_residual else features) + self.net.attention(0, joined, context)
        x = self.net.feed_forward(0, x, context)
        return self.net.norm("norm", x) if self.norm_output else x

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states if self.norm_output else self.net.norm("norm", states))

    def tokens(self, columns: int) -> Tensor:
        return super().tokens(columns) + (self.net.weights["d2t"].long() if "d2t" in self.net.weights else 0)


class Mtp(Stepwise):
    shifted = True

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        joined = torch.cat((self.net.norm("enorm", self.embed(tokens)), self.net.norm("hnorm", features)), 1)
        return self.net.run(self.net.project("eh_proj", joined), context)


class DraftModel(Stepwise):
    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        return self.net.run(self.embed(tokens), context)

    def logits(self, states: Tensor) -> Tensor:
        return self.net.logits(states)


@dataclass(frozen=True)
class Parallel(Drafter):
    """Drafts a chain in one pass over mask tokens."""

    mask_token: int

    @abstractmethod
    def predict(self, stream: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        """[roots, num_steps, width]: the state that gives each draft."""

    def grow(self, stream: DraftPass, trees: list[Growth], shape: TreeShape) -> None:
        roots, tokens = self.net.ids([tree.root for tree in trees]), self.net.ids([tree.token for tree in trees])
        paths: list[Tokens] = [()] * len(trees)
        for states in self.predict(stream, roots, tokens, shape.num_steps).unbind(1):
            levels = self.branch(list(zip(trees, paths, strict=True)), states, shape.topk)
            paths = [tree.chained(level) for tree, level in zip(trees, levels, strict=True)]

    def run_blocks(self, stream: DraftPass, starts: Tensor, tokens: Tensor, within: Tensor) -> Tensor:
        """Each row of `tokens` is a block that sees the slots before its start, and itself as `within` says."""
        blocks, length = tokens.shape
        past = stream.context.positions < starts.repeat_interleave(length)[:, None]
        positions = starts[:, None] + torch.arange(length, device=starts.device)
        sight = torch.cat((past, within.new_ones(blocks).diag().kron(within)), 1)
        context = self.net.extend(stream.context, positions.flatten(), sight)
        return self.net.run(self.embed(tokens.flatten()), context).view(blocks, length, self.net.arch.width)


class Pard(Parallel):
    def commit(self, tokens: Tensor, states: States) -> DraftPass:
        context = self.net.begin(len(tokens))
        return DraftPass(context, self.net.run(self.embed(tokens), context))

    def predict(self, stream: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        masks = roots.new_full((len(roots), num_steps - 1), self.mask_token)
        causal = stream.context.sight.new_ones(num_steps - 1, num_steps - 1).tril()
        return torch.cat((stream.states[roots, None], self.run_blocks(stream, roots + 1, masks, causal)), 1)

    def logits(self, states: Tensor) -> Tensor:
        return self.net.logits(states)


@dataclass(frozen=True)
class DFlash(Parallel):
    layers: tuple[int, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(layer + 1 for layer in self.layers)

    def commit(self, tokens: Tensor, states: States) -> DraftPass:
        x = self.net.norm("hidden_norm", self.net.project("fc", torch.cat([states(tap) for tap in self.taps], 1)))
        context = self.net.begin(len(x))
        for index in range(self.net.arch.depth):
            self.net.remember(index, x, context)
        return DraftPass(context, x)

    def predict(self, stream: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        block = torch.cat((tokens[:, None], roots.new_full((len(roots), num_steps), self.mask_token)), 1)
        everything = stream.context.sight.new_ones(num_steps + 1, num_steps + 1)
        return self.run_blocks(stream, roots, block, everything)[:, 1:]


def look_up(tokens: Tokens, tree: Growth, num_steps: int) -> None:
    """N-gram drafting: what followed the latest earlier occurrence of the last three tokens, or two, or one."""
    known = tokens[: tree.root + 1]
    ends = [end for end in range(len(known) - 1, 0, -1) if known[end - 1] == known[-1]]
    matches = (end for size in (3, 2, 1) for end in ends if end >= size and known[end - size : end] == known[-size:])
    drafts = known[next(matches, len(known)) :][:num_steps]
    for depth, token in enumerate(drafts):
        tree.branch(drafts[:depth], [token], [0.0], math.inf)
