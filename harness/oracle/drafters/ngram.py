"""N-gram drafting: what followed the latest earlier occurrence of the last three tokens, or two, or one."""

import math

from specparity.engine.requests import Tokens
from specparity.harness.oracle.tree import TreeBuilder


def look_up(tokens: Tokens, tree: TreeBuilder, num_steps: int) -> None:
    known = tokens[: tree.root + 1]
    ends = [end for end in range(len(known) - 1, 0, -1) if known[end - 1] == known[-1]]
    matches = (end for size in (3, 2, 1) for end in ends if end >= size and known[end - size : end] == known[-size:])
    drafts = known[next(matches, len(known)) :][:num_steps]
    for depth, token in enumerate(drafts):
        tree.branch(drafts[:depth], [token], [0.0], math.inf)
