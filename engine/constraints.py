"""Constrained output: the protocol that a grammar library fills, and the table that an engine runs."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from specparity.engine.errors import insist

MAX_STATES = 1024
FORBIDDEN = -1


class Grammar(Protocol):
    """A finite-state grammar over token ids. `Automaton.of` turns it into a request's `constraint`."""

    def start(self) -> Hashable:
        """The state before the first output token."""

    def allowed(self, state: Hashable) -> Mapping[int, Hashable]:
        """Each token that may follow, with the state that it leads to."""


@dataclass(frozen=True)
class Automaton:
    """A grammar as a table of at most 1,024 states, which a request takes as its `constraint`."""

    edges: tuple[tuple[tuple[int, int], ...], ...]
    """`edges[state]` holds a (token, next state) pair for each token that is allowed. State 0 is the start."""

    def __post_init__(self) -> None:
        count = len(self.edges)
        insist(1 <= count <= MAX_STATES, f"a constraint needs 1 to {MAX_STATES} states, not {count}")
        for state, edges in enumerate(self.edges):
            insist(edges, f"state {state} of the constraint allows no token; let it allow EOS")
            insist(
                all(token >= 0 and 0 <= to < count for token, to in edges),
                f"state {state} of the constraint has a negative token or leads to no state",
            )

    @classmethod
    def of(cls, grammar: Grammar) -> "Automaton":
        """Walks every state that the grammar can reach."""
        states = [grammar.start()]
        numbers = {states[0]: 0}
        edges = []
        for state in states:
            allowed = grammar.allowed(state)
            for following in allowed.values():
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
            insist(len(states) <= MAX_STATES, f"the grammar has more than {MAX_STATES} states")
            edges.append(tuple(sorted((token, numbers[to]) for token, to in allowed.items())))
        return cls(tuple(edges))
