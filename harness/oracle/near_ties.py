"""How many drafts a correct engine can accept at one root, when rounding may decide every near-tie either way."""

from collections.abc import Collection, Iterable

from specparity.engine.requests import Tokens
from specparity.engine.settings import TreeShape
from specparity.harness.oracle.tree import Growth

SPARE_NODES = 4
"""How many more children and beam nodes than the engine's are followed."""
_ALWAYS = 1e4


class Bracket(Growth):
    """Grows every tree that errors of up to `noise` in the difference of two scores can give, as one wider tree.

    A node is *possible* if some of those trees have it, and *sure* if all do. Both sets err on the safe side.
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

    def _came(self, path: Tokens) -> bool:
        return path == self._following[: len(path)]

    def preferred(self, parent: Tokens) -> list[int]:
        return list(self._following[len(parent) :][:1]) if self._came(parent) else []

    def _can_win(self, node: Tokens, rivals: Collection[Tokens], room: int) -> bool:
        return sum(self._scores[rival] > self._scores[node] + self._noise for rival in rivals) < room

    def _must_win(self, node: Tokens, rivals: Collection[Tokens], room: int) -> bool:
        """A node's own descendants are no rivals, since they never outscore it."""
        least = self._scores[node] - self._noise
        close = sum(self._scores[rival] >= least for rival in rivals if rival[: len(node)] != node)
        return close < room and all(
            score < least for path, score in self._unexplored.items() if path[: len(node)] != node
        )

    def branch(self, parent: Tokens, tokens: Iterable[int], logprobs: Iterable[float], lead: float) -> list[Tokens]:
        children, topk = super().branch(parent, tokens, logprobs, lead), self._shape.topk
        if parent in self._may_expand:
            self._possible.update(child for child in children if self._can_win(child, children, topk))
        if parent in self._must_expand:
            self._sure.update(child for child in children if self._must_win(child, children, topk))
        weakest = min((child for child in children if not self._came(child)), key=self._scores.__getitem__)
        if weakest in self._possible:
            self._unexplored[parent] = self._scores[weakest]
        return children

    def beam(self, level: list[Tokens], topk: int) -> list[Tokens]:
        possible, sure = self._possible.intersection(level), self._sure.intersection(level)
        candidates = [node for node in possible if self._can_win(node, sure, self._shape.topk)]
        self._must_expand.update(node for node in sure if self._must_win(node, possible, self._shape.topk))
        self._may_expand.update(candidates)
        candidates.sort(key=lambda node: (not self._came(node), -self._scores[node], node))
        self._unexplored.update((node, self._scores[node]) for node in candidates[topk:])
        return candidates[:topk]

    def chained(self, level: list[Tokens]) -> Tokens:
        return self.beam(level, 1)[0]

    def accepted(self) -> range:
        """As far as the following tokens go."""
        room = self._shape.num_draft_tokens - 1
        path = [self._following[:depth] for depth in range(1, len(self._following) + 1)]
        least = (node in self._sure and self._must_win(node, self._possible, room) for node in path)
        most = (node in self._possible and self._can_win(node, self._sure, room) for node in path)
        return range([*least, False].index(False), [*most, False].index(False) + 1)
