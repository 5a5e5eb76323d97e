"""The rule that makes a draft tree out of a drafter's scores."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from specparity.engine.requests import Tokens
from specparity.engine.trace import DraftTree


@dataclass(frozen=True)
class Proposal:
    tree: DraftTree
    """Its nodes are stored best first."""
    margin: float
    """The smallest gap at any cut that decided the tree, with the slack that it leaned by."""


class Growth:
    """The tree below `token`, at position `root`. Every cut prefers, by `slack`, what the tree `lean` chose there."""

    def __init__(self, root: int, token: int, lean: DraftTree | None, slack: float) -> None:
        self.root, self.token, self.slack = root, token, slack
        self._lean_kept = frozenset(lean.paths if lean else ())
        self._lean_expanded = frozenset(lean.expanded if lean else ())
        self._scores: dict[Tokens, float] = {(): 0.0}
        self._expanded: list[Tokens] = []
        self._leads: dict[Tokens, float] = {}
        self._margin = math.inf

    def preferred(self, parent: Tokens) -> list[int]:
        return [path[-1] for path in self._lean_kept | self._lean_expanded if path and path[:-1] == parent]

    def branch(self, parent: Tokens, tokens: Iterable[int], logprobs: Iterable[float], lead: float) -> list[Tokens]:
        """Add a node's best children, the weakest of which leads the next token by `lead`."""
        base = self._scores[parent]
        children = {(*parent, token): base + logprob for token, logprob in zip(tokens, logprobs, strict=True)}
        self._scores |= children
        self._leads[min(children, key=children.__getitem__)] = lead
        return list(children)

    def beam(self, level: list[Tokens], topk: int) -> list[Tokens]:
        """The nodes of a level that get children."""
        beam = self._best(level, topk, self._lean_expanded)
        self._expanded += beam
        return beam

    def chained(self, level: list[Tokens]) -> Tokens:
        """The node that a parallel drafter's next draft follows."""
        return level[0]

    def proposal(self, num_draft_tokens: int) -> Proposal:
        kept = self._best([path for path in self._scores if path], num_draft_tokens - 1, self._lean_kept)
        paths = [(), *sorted(kept, key=lambda path: (-self._scores[path], len(path), path))]
        nodes = {path: node for node, path in enumerate(paths)}
        # A cut among children decided nothing unless the weakest child went on to be kept or expanded.
        leads = (self._leads.get(path, math.inf) for path in (*kept, *self._expanded))
        return Proposal(
            DraftTree(
                tokens=(self.token, *(path[-1] for path in paths[1:])),
                parents=(-1, *(nodes[path[:-1]] for path in paths[1:])),
                scores=tuple(self._scores[path] for path in paths),
                expanded=tuple(self._expanded),
            ),
            min((self._margin, *leads)),
        )

    def _best(self, paths: list[Tokens], count: int, preferred: Collection[Tokens]) -> list[Tokens]:
        """On a tie a parent comes before its child, and then the lowest tokens first."""
        ranked = sorted((-self._scores[path] - self.slack * (path in preferred), len(path), path) for path in paths)
        if len(ranked) > count:
            self._margin = min(self._margin, ranked[count][0] - ranked[count - 1][0])
        return [path for _, _, path in ranked[:count]]
