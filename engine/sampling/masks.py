"""Constraints on the device: a transition table and a current state for each seat."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specparity.engine.constraints import FORBIDDEN
from specparity.engine.ranking import take
from specparity.engine.runtime import Runtime
from specparity.engine.sequence import Lease
from specparity.engine.tree import Tree


class Masks:
    """A seat without a constraint has one state, in which every token leads back to it."""

    def __init__(self, runtime: Runtime, seats: int, vocab_size: int) -> None:
        self.runtime = runtime
        self.transitions = runtime.zeros(seats, 1, vocab_size, dtype=torch.int16)
        self.states = runtime.zeros(seats)
        """After the root."""

    def admit(self, lease: Lease) -> None:
        constraint = lease.request.constraint
        self.transitions[lease.seat].zero_()
        state = 0
        if constraint is not None:
            table = np.full((len(constraint.edges), self.transitions.shape[2]), FORBIDDEN)
            for row, edges in zip(table, constraint.edges, strict=True):
                tokens, following = zip(*edges, strict=True)
                row[list(tokens)] = following
            self.transitions = F.pad(self.transitions, (0, 0, 0, max(0, len(table) - self.transitions.shape[1])))
            self.transitions[lease.seat, : len(table)] = self.runtime.upload(table, torch.int16)
            for token in lease.sequence.output:
                state = int(table[state, token])
        self.states[lease.seat].fill_(state)

    def _after(self, seats: Tensor, states: Tensor, tokens: Tensor, counted: Tensor) -> Tensor:
        """Follows `tokens` [B, n, length] where `counted`. A forbidden draft, never accepted, leads to state 0."""
        for token, real in zip(tokens.unbind(2), counted.unbind(2), strict=True):
            states = self.transitions[seats[:, None], states, token].long().clamp(min=0).where(real, states)
        return states

    def node_states(self, seats: Tensor, tree: Tree) -> Tensor:
        nodes = tree.ancestors[..., 1:]
        roots = self.states[seats][:, None].expand_as(tree.tokens)
        return self._after(seats, roots, take(tree.tokens, nodes.clamp(min=0)), nodes >= 0)

    def forbidden(self, seats: Tensor, tree: Tree) -> Tensor:
        """[B, N, V]"""
        return self.transitions[seats[:, None], self.node_states(seats, tree)] == FORBIDDEN

    def advance(self, seats: Tensor, tokens: Tensor, counts: Tensor) -> None:
        counted = self.runtime.arange(tokens.shape[1]) < counts[:, None]
        self.states[seats] = self._after(seats, self.states[seats][:, None], tokens[:, None], counted[:, None])[:, 0]
