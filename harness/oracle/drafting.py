"""What a drafter must propose, and how much of it must be accepted."""

from __future__ import annotations

import pkgutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens, prefix_keys
from specparity.engine.settings import DRAFTER_TRAITS, TreeShape
from specparity.engine.trace import DraftTree
from specparity.harness.oracle import drafters
from specparity.harness.oracle.checkpoint import CheckpointConfig, Weights
from specparity.harness.oracle.drafters.base import SPECULATORS_TYPES, Drafter, DraftPass, usual_name
from specparity.harness.oracle.drafters.inner_mtp import head_weights
from specparity.harness.oracle.memo import Memo
from specparity.harness.oracle.target import Routing, Target, frozen
from specparity.harness.oracle.tree import SPARE_NODES, NearTieBuilder, Proposal, TreeBuilder

if TYPE_CHECKING:
    from specparity.engine.trace import Array

ROWS_A_PASS = 128
"""The most rows that are drafted in one pass, whose attention costs the square of its rows."""


def _drafter_classes() -> dict[str, type[Drafter]]:
    modules = (import_module(f"{drafters.__name__}.{one.name}") for one in pkgutil.iter_modules(drafters.__path__))
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {one.kind: one for one in classes if issubclass(one, Drafter) and vars(one).get("kind")}


def drafter_kind(folder: Path) -> str:
    """Which drafter a checkpoint holds, told from its tensors: heads often give their target's architecture."""
    config = CheckpointConfig.read(folder / "config.json")
    config.only("speculators_model_type", *SPECULATORS_TYPES)
    if config.get("backbone_hidden_size"):  # Gemma's assistant, which vLLM and SGLang run as MTP
        return "mtp"
    weights = Weights(folder, torch.float32, "cpu", usual_name)
    classes = _drafter_classes().values()
    matches = [one for one in classes if one.marker in weights or config.get(one.marker) is not None]
    if not matches:
        return "draft_model"
    best = max(matches, key=lambda one: one.precedence)
    if best.marker in weights:  # A head in an unsupported layout must not be taken for a damaged one later.
        best.check_layout(config)
    return best.kind


def kind_beside(target: Target, folder: Path) -> str:
    """As `drafter_kind`. A target that is named as its own drafter means its MTP head, if it has one."""
    inside = folder == target.decoder.weights.folder and head_weights(target.decoder).stored
    return "mtp" if inside else drafter_kind(folder)


class DraftOracle:
    def __init__(
        self, kind: str, folder: Path | None, target: Target, conventions: frozenset[str] = frozenset()
    ) -> None:
        classes = _drafter_classes()
        kinds = [name for name, traits in DRAFTER_TRAITS.items() if name in classes or not traits.checkpoint]
        insist(kind in kinds, f"drafter={kind!r} is not one of {', '.join(kinds)}")
        self._kind, self._traits, self._target = kind, DRAFTER_TRAITS[kind], target
        self.drafter: Drafter | None = None
        """None for a drafter without a checkpoint, such as n-gram lookup."""
        if self._traits.checkpoint:
            if folder is None:
                raise InputError(f"drafter={kind} needs a checkpoint")
            config = CheckpointConfig.read(folder / "config.json")
            loaded = classes[kind].layout_of(config, target.decoder).load(config, target.decoder)
            self.drafter = replace(loaded, conventions=conventions)
        self.shifted, self.noise = (self.drafter or Drafter).shifted, (self.drafter or Drafter).noise
        self._proposals: Memo[Proposal] = Memo(megabytes=32)

    @torch.inference_mode()
    def kv(self, tokens: Tokens, adapter: str | None, routing: Routing | None = None) -> Array | None:
        """[layers, 2, len(tokens) - 1, kv_heads, head_dim]"""
        if self.drafter is None:
            return None
        kv = self.drafter.kv(self._prefill(self.drafter, tokens, adapter, routing).context)
        return None if kv is None else frozen(kv[:, :, : len(tokens) - 1])

    @torch.inference_mode()
    def trees(
        self,
        tokens: Tokens,
        adapter: str | None,
        roots: tuple[int, ...],
        shape: TreeShape,
        routing: Routing | None = None,
        prefer: tuple[DraftTree, ...] | None = None,
        tolerance: float = 0.0,
    ) -> tuple[Proposal, ...]:
        """For each root, the tree that must be proposed when `tokens[: root + 1]` are committed.

        `prefer` holds an engine's own trees, whose nodes then win any top-k that they lose by less than `tolerance`.
        So a tree that differs only by rounding comes back with the same paths, and with the oracle's scores.
        """
        self.check(shape)
        if not all(self.shifted <= root < len(tokens) for root in roots):
            raise IndexError(f"the roots {roots} do not all lie within {len(tokens)} tokens")
        questions = list(zip(roots, prefer if prefer and tolerance else (None,) * len(roots), strict=True))
        prefixes = prefix_keys((), (*tokens, 0))
        keys = [
            (prefixes[root + 1], adapter, self._target.forced(routing, root), shape, tree, tree and tolerance)
            for root, tree in questions
        ]
        found = {row: known for row, key in enumerate(keys) if (known := self._proposals.get(key))}
        missing = {
            row: TreeBuilder(root, tokens[root], tree, tolerance)
            for row, (root, tree) in enumerate(questions)
            if row not in found
        }
        if missing and shape.num_steps:
            self._grow(tokens, adapter, routing, list(missing.values()), shape)
        for row, builder in missing.items():
            size = 8 * len(routing or ()) + 200 * (shape.num_draft_tokens + shape.num_steps * shape.topk)
            found[row] = self._proposals.put(keys[row], builder.proposal(shape.num_draft_tokens), size)
        return tuple(found[row] for row in range(len(roots)))

    @torch.inference_mode()
    def accept_ranges(
        self, tokens: Tokens, adapter: str | None, roots: tuple[int, ...], shape: TreeShape, noise: float
    ) -> list[range]:
        """For each root, how many of the tokens after it a correct engine can accept, given its drafter's `noise`."""
        trees = [NearTieBuilder(n, tokens[n], tokens[n + 1 :][: shape.num_steps], shape, noise) for n in roots]
        if trees:
            self._grow(tokens, adapter, None, [*trees], replace(shape, topk=shape.topk + SPARE_NODES))
        return [tree.accepted() for tree in trees]

    def check(self, shape: TreeShape) -> None:
        possible = shape.topk == 1 or self._traits.trees
        insist(possible, f"this drafter proposes chains only, so topk={shape.topk} is impossible")

    def _grow(
        self, tokens: Tokens, adapter: str | None, routing: Routing | None, trees: list[TreeBuilder], shape: TreeShape
    ) -> None:
        if self.drafter is None:
            for tree in trees:
                import_module(f"{drafters.__name__}.{self._kind}").look_up(tokens, tree, shape.num_steps)
            return
        prefill = self._prefill(self.drafter, tokens, adapter, routing)
        group = max(1, ROWS_A_PASS // (shape.num_steps if self._traits.parallel else shape.topk))
        for start in range(0, len(trees), group):
            self.drafter.grow(prefill, trees[start : start + group], shape)

    def _prefill(self, drafter: Drafter, tokens: Tokens, adapter: str | None, routing: Routing | None) -> DraftPass:
        key = (self, tokens, adapter, routing) if drafter.taps else (self, tokens)
        if isinstance(known := self._target.passes.get(key), DraftPass):
            return known
        self._target.check(tokens)
        ids = drafter.net.ids(tokens)
        prefill = drafter.prefill(ids, lambda tap: self._target.state(tap, tokens[:-1], adapter, routing))
        self._target.passes.put(key, prefill, prefill.context.size + prefill.states.nbytes)
        return prefill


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
