"""What a drafter must propose, and how much of it must be accepted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import DRAFTERS, TreeShape
from specparity.engine.trace import DraftTree
from specparity.harness.oracle import heads
from specparity.harness.oracle.drafters import Drafter, DraftPass, Stepwise, look_up
from specparity.harness.oracle.memo import Memo
from specparity.harness.oracle.near_ties import SPARE_NODES, Bracket
from specparity.harness.oracle.target import Routing, Target, frozen
from specparity.harness.oracle.tree import Growth, Proposal

if TYPE_CHECKING:
    from specparity.engine.trace import Array

ROWS_A_PASS = 128
"""Roots are drafted in groups, because the rows of a pass also attend, masked, to one another."""


class DraftOracle:
    def __init__(self, drafter: Drafter | None, target: Target) -> None:
        """N-gram lookup has no `drafter`."""
        self.drafter, self._target = drafter, target
        self.shifted = drafter is not None and drafter.shifted
        self._proposals: Memo[Proposal] = Memo(megabytes=32)

    @torch.inference_mode()
    def kv(self, tokens: Tokens, adapter: str | None, routing: Routing | None = None) -> Array | None:
        """[layers, 2, len(tokens) - 1, kv_heads, head_dim]"""
        if self.drafter is None:
            return None
        context = self._stream(self.drafter, tokens, adapter, routing).context
        return frozen(self.drafter.net.kv(context)[:, :, : len(tokens) - 1])

    @torch.inference_mode()
    def trees(
        self,
        tokens: Tokens,
        adapter: str | None,
        roots: tuple[int, ...],
        shape: TreeShape,
        routing: Routing | None = None,
        lean: tuple[DraftTree, ...] | None = None,
        slack: float = 0.0,
    ) -> tuple[Proposal, ...]:
        """For each root, the tree that must be proposed when `tokens[: root + 1]` are committed.

        `lean` holds an engine's own trees. Every cut prefers their choice by `slack`, so one that is within that
        noise comes back with the same paths, and with the oracle's scores.
        """
        self.check(shape)
        if not all(self.shifted <= root < len(tokens) for root in roots):
            raise IndexError(f"the roots {roots} do not all lie within {len(tokens)} tokens")
        leans = lean if lean and slack else (None,) * len(roots)
        questions = list(zip(roots, leans, strict=True))
        keys = [
            (tokens[: root + 1], adapter, self._target.forced(routing, root), shape, tree, tree and slack)
            for root, tree in questions
        ]
        found = {row: known for row, key in enumerate(keys) if (known := self._proposals.get(key))}
        missing = {
            row: Growth(root, tokens[root], tree, slack)
            for row, (root, tree) in enumerate(questions)
            if row not in found
        }
        if missing and shape.num_steps:
            self._grow(tokens, adapter, routing, list(missing.values()), shape)
        for row, growth in missing.items():
            size = 16 * growth.root + 200 * (shape.num_draft_tokens + shape.num_steps * shape.topk)
            found[row] = self._proposals.put(keys[row], growth.proposal(shape.num_draft_tokens), size)
        return tuple(found[row] for row in range(len(roots)))

    @torch.inference_mode()
    def brackets(
        self, tokens: Tokens, adapter: str | None, roots: tuple[int, ...], shape: TreeShape, noise: float
    ) -> list[range]:
        """For each root, how many of the tokens after it a correct engine can accept, given its drafter's `noise`."""
        trees = [Bracket(root, tokens[root], tokens[root + 1 :][: shape.num_steps], shape, noise) for root in roots]
        if trees:
            self._grow(tokens, adapter, None, trees, replace(shape, topk=shape.topk + SPARE_NODES))
        return [tree.accepted() for tree in trees]

    def check(self, shape: TreeShape) -> None:
        branches = shape.topk == 1 or isinstance(self.drafter, Stepwise)
        insist(branches, f"this drafter proposes chains only, so topk={shape.topk} is impossible")

    def _grow(
        self, tokens: Tokens, adapter: str | None, routing: Routing | None, trees: Sequence[Growth], shape: TreeShape
    ) -> None:
        if self.drafter is None:
            for tree in trees:
                look_up(tokens, tree, shape.num_steps)
            return
        stream = self._stream(self.drafter, tokens, adapter, routing)
        group = max(1, ROWS_A_PASS // (shape.topk if isinstance(self.drafter, Stepwise) else shape.num_steps))
        for start in range(0, len(trees), group):
            self.drafter.grow(stream, list(trees[start : start + group]), shape)

    def _stream(self, drafter: Drafter, tokens: Tokens, adapter: str | None, routing: Routing | None) -> DraftPass:
        key = (self, tokens, adapter, routing) if drafter.taps else (self, tokens)
        if isinstance(known := self._target.passes.get(key), DraftPass):
            return known
        self._target.check(tokens)
        stream = drafter.commit(
            drafter.net.ids(tokens), lambda tap: self._target.state(tap, tokens[:-1], adapter, routing)
        )
        self._target.passes.put(key, stream, stream.context.size + stream.states.nbytes)
        return stream


def open_drafter(kind: str, folder: Path | None, target: Target) -> DraftOracle:
    insist(kind in DRAFTERS, f"drafter={kind!r} is not one of {', '.join(DRAFTERS)}")
    if kind == "ngram":
        return DraftOracle(None, target)
    if folder is None:
        raise InputError(f"drafter={kind} needs a checkpoint")
    openers = {
        "eagle": heads.open_eagle,
        "eagle3": heads.open_eagle3,
        "mtp": heads.open_mtp,
        "draft_model": heads.open_draft_model,
        "pard": heads.open_pard,
        "dflash": heads.open_dflash,
    }
    return DraftOracle(openers[kind](folder, target.decoder), target)


def accepted_path(tree: DraftTree, following: Tokens) -> Tokens:
    """The longest path of the tree that the target's own next tokens begin with."""
    return max((path for path in tree.paths if following[: len(path)] == path), key=len)


def accepted_per_step(
    drafter: DraftOracle, prompt: Tokens, output: Tokens, adapter: str | None, shape: TreeShape, limit: int
) -> tuple[int, ...]:
    """The accepted drafts of each step of a request that returned `limit` tokens, as engines count them.

    Prefill gives the first token and is no step, the bonus token is not counted, and the last step is not clipped:
    so `output`, the greedy continuation, has to run `num_steps` past the limit.
    """
    roots = tuple(range(len(prompt), len(prompt) + limit - 1))
    proposals = drafter.trees(prompt + output, adapter, roots, shape)
    counts: list[int] = []
    emitted = 1
    while emitted < limit:
        counts.append(len(accepted_path(proposals[emitted - 1].tree, output[emitted:])))
        emitted += counts[-1] + 1
    return tuple(counts)
