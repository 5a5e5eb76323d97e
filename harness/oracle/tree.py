"""EAGLE's rule for building a draft tree from a drafter's scores. A node is named by its path of tokens."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from specparity.engine.requests import Tokens
from specparity.engine.settings import TreeShape
from specparity.engine.trace import DraftTree

SPARE_NODES = 4
"""How many more children and beam nodes than the engine's a `NearTieBuilder` follows."""
_ALWAYS = 1e4


@dataclass(frozen=True)
class Proposal:
    tree: DraftTree
    """Its nodes are stored best first."""
    margin: float
    """The smallest score gap at any top-k that shaped the tree, tolerance included. Near 0, rounding can change it."""
    narrowly_expanded: frozenset[Tokens] = frozenset()
    """Beam nodes that lead the best node left out by no more than the tolerance, and that were not preferred."""


class TreeBuilder:
    """Builds the tree below `token`, at position `root`. Nodes of the tree `prefer` win a top-k within `tolerance`."""

    def __init__(self, root: int, token: int, prefer: DraftTree | None, tolerance: float) -> None:
        self.root, self.token, self.tolerance = root, token, tolerance
        self._prefer_kept = frozenset(prefer.paths if prefer else ())
        self._prefer_expanded = frozenset(prefer.expanded if prefer else ())
        self._scores: dict[Tokens, float] = {(): 0.0}
        self._expanded: list[Tokens] = []
        self._child_margins: dict[Tokens, float] = {}
        self._margin = math.inf
        self._narrow: set[Tokens] = set()

    def preferred(self, parent: Tokens) -> list[int]:
        return [path[-1] for path in self._prefer_kept | self._prefer_expanded if path and path[:-1] == parent]

    def branch(self, parent: Tokens, tokens: Iterable[int], logprobs: Iterable[float], margin: float) -> list[Tokens]:
        """Add a node's best children, the weakest of which beats the next token by `margin`."""
        base = self._scores[parent]
        children = {(*parent, token): base + logprob for token, logprob in zip(tokens, logprobs, strict=True)}
        self._scores |= children
        self._child_margins[min(children, key=children.__getitem__)] = margin
        return list(children)

    def beam(self, level: list[Tokens], topk: int) -> list[Tokens]:
        """Chooses the `topk` nodes of a level that get children."""
        beam = self._best(level, topk, self._prefer_expanded)
        self._expanded += beam
        if self.tolerance:
            rival = max((self._scores[path] for path in level if path not in beam), default=-math.inf)
            close = {path for path in beam if self._scores[path] - rival <= self.tolerance}
            self._narrow |= close - self._prefer_expanded
        return beam

    def chained(self, level: list[Tokens]) -> Tokens:
        """The node that a parallel drafter's next draft follows."""
        return level[0]

    def proposal(self, num_draft_tokens: int) -> Proposal:
        kept = self._best([path for path in self._scores if path], num_draft_tokens - 1, self._prefer_kept)
        paths = [(), *sorted(kept, key=lambda path: (-self._scores[path], len(path), path))]
        nodes = {path: node for node, path in enumerate(paths)}
        # The top-k among children decided nothing unless the weakest child went on to be kept or expanded.
        margins = (self._child_margins.get(path, math.inf) for path in (*kept, *self._expanded))
        return Proposal(
            DraftTree(
                tokens=(self.token, *(path[-1] for path in paths[1:])),
                parents=(-1, *(nodes[path[:-1]] for path in paths[1:])),
                scores=tuple(self._scores[path] for path in paths),
                expanded=tuple(self._expanded),
            ),
            min((self._margin, *margins)),
            frozenset(self._narrow),
        )

    def _best(self, paths: list[Tokens], count: int, preferred: Collection[Tokens]) -> list[Tokens]:
        """The `count` best paths. On a tie a parent comes before its child, and then the lowest tokens first."""
        ranked = sorted((-self._scores[path] - self.tolerance * (path in preferred), len(path), path) for path in paths)
        if len(ranked) > count:
            self._margin = min(self._margin, ranked[count][0] - ranked[count - 1][0])
        return [path for _, _, path in ranked[:count]]


class NearTieBuilder(TreeBuilder):
    """Finds how many drafts a correct engine can accept if the difference of two scores may be off by `noise`.

    It builds all such trees as one wider tree. A node is *possible* if some have it, and *sure* if all do.
    Both sets err on the safe side.
    """

    def __init__(self, root: int, token: int, following: Tokens, shape: TreeShape, noise: float) -> None:
        """`following` are the tokens that came after the root."""
        super().__init__(root, token, None, _ALWAYS)
        self._following, self._shape, self._noise = following, shape, noise
        self._possible: set[Tokens] = set()
        self._sure: set[Tokens] = set()
        self._may_expand: set[Tokens] = {()}
        self._must_expand: set[Tokens] = {()}
        self._unexplored: dict[Tokens, float] = {}
        """For a node with possible descendants that were not scored, the highest score that those can have."""

    def _is_output(self, path: Tokens) -> bool:
        return path == self._following[: len(path)]

    def preferred(self, parent: Tokens) -> list[int]:
        return list(self._following[len(parent) :][:1]) if self._is_output(parent) else []

    def _can_win(self, node: Tokens, rivals: Collection[Tokens], room: int) -> bool:
        return sum(self._scores[rival] > self._scores[node] + self._noise for rival in rivals) < room

    def _must_win(self, node: Tokens, rivals: Collection[Tokens], room: int) -> bool:
        """Whether it is among the `room` best whatever the noise. Its own descendants never outscore it."""
        least = self._scores[node] - self._noise
        close = sum(self._scores[rival] >= least for rival in rivals if rival[: len(node)] != node)
        return close < room and all(
            score < least for path, score in self._unexplored.items() if path[: len(node)] != node
        )

    def branch(self, parent: Tokens, tokens: Iterable[int], logprobs: Iterable[float], margin: float) -> list[Tokens]:
        children, topk = super().branch(parent, tokens, logprobs, margin), self._shape.topk
        if parent in self._may_expand:
            self._possible.update(child for child in children if self._can_win(child, children, topk))
        if parent in self._must_expand:
            self._sure.update(child for child in children if self._must_win(child, children, topk))
        weakest = min((child for child in children if not self._is_output(child)), key=self._scores.__getitem__)
        if weakest in self._possible:
            self._unexplored[parent] = self._scores[weakest]
        return children

    def beam(self, level: list[Tokens], topk: int) -> list[Tokens]:
        possible, sure = self._possible.intersection(level), self._sure.intersection(level)
        candidates = [node for node in possible if self._can_win(node, sure, self._shape.topk)]
        self._must_expand.update(node for node in sure if self._must_win(node, possible, self._shape.topk))
        self._may_expand.update(candidates)
        candidates.sort(key=lambda node: (not self._is_output(node), -self._scores[node], node))
        self._unexplored.update((node, self._scores[node]) for node in candidates[topk:])
        return candidates[:topk]

    def chained(self, level: list[Tokens]) -> Tokens:
        return self.beam(level, 1)[0]

    def accepted(self) -> range:
        """The possible numbers of accepted drafts, up to the number of following tokens."""
        room = self._shape.num_draft_tokens - 1
        path = [self._following[:depth] for depth in range(1, len(self._following) + 1)]
        least = (node in self._sure and self._must_win(node, self._possible, room) for node in path)
        most = (node in self._possible and self._can_win(node, self._sure, room) for node in path)
        return range([*least, False].index(False), [*most, False].index(False) + 1)
