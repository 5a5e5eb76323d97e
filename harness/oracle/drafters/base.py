"""What drafters share. With t_0..t_n committed, the root is t_n, and the target has read the n tokens before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.requests import Tokens
from specparity.engine.settings import TreeShape
from specparity.harness.oracle.architecture import PROJECTIONS, read_decoder
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes, Weights
from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.routing import top_k
from specparity.harness.oracle.target import TargetModel
from specparity.harness.oracle.tree import TreeBuilder

States = Callable[[int], Tensor]
"""The target's hidden states at a tap: tap i is layer i's input, and tap -1 the output of the final norm."""
SPECULATORS_TYPES = ("eagle", "eagle3", "dflash", "dspark")
_ALIASES = (("midlayer.", "layers.0."), ("transformer.", "layers.0."), ("fusion_fc.", "fc."))


def usual_name(name: str) -> str:
    """A head's tensor as the bundled heads name it."""
    name = name.removeprefix("model.")
    return next((ours + name.removeprefix(theirs) for theirs, ours in _ALIASES if name.startswith(theirs)), name)


def must_fit(config: CheckpointConfig, name: str, own: int, target: int) -> None:
    folder = config.path.parent
    insist(own == target, f"{folder} does not fit the target: its {name} is {own}, and the target's {target}")


@dataclass(frozen=True)
class DraftPass:
    """A drafter's pass over the committed tokens."""

    context: Context
    states: Tensor


@dataclass(frozen=True)
class Drafter(ABC):
    net: Decoder
    target: TargetModel
    taps: tuple[int, ...]
    """The target's hidden states that it reads. A whole model reads none."""
    conventions: frozenset[str] = field(default=frozenset(), kw_only=True)
    """Where the judged engine runs it otherwise than its makers do, as in `EngineInfo.head_conventions`."""

    kind = ""
    """Its name in `Settings.drafter`."""
    marker, precedence = "", 2
    """A tensor or config key by which its checkpoints are recognised. Of several that match, the highest wins."""
    noise = 1.0
    """The rounding error of its scores, as a share of a whole draft model's. `benchmarks/noise.py` measures it."""
    shifted = False
    """Whether KV slot i is computed from token i + 1, as in EAGLE."""
    fixed: ClassVar[dict[str, bool]] = {}
    """Config entries that are supported with one value only."""

    @classmethod
    def layout_of(cls, config: CheckpointConfig, target: TargetModel) -> "type[Drafter]":
        """The class that reads this checkpoint, for a kind that has several layouts."""
        return cls

    @classmethod
    @abstractmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        """Opens the checkpoint beside `config`, and refuses one that does not fit the target."""

    @abstractmethod
    def grow(self, prefill: DraftPass, trees: list[TreeBuilder], shape: TreeShape) -> None:
        """Drafts the trees of several roots together. The attention mask keeps each row to its own root's past."""

    def prefill(self, tokens: Tensor, states: States) -> DraftPass:
        context = self.net.begin(len(tokens))
        return DraftPass(context, self.net.run(self.embed(tokens), context))

    def kv(self, context: Context) -> Tensor | None:
        """As `TargetPass.kv`. Also None for a drafter that keeps no cache of its own."""
        return self.net.kv(context)

    def embed(self, tokens: Tensor) -> Tensor:
        return (self.net if "embed_tokens.weight" in self.net.weights else self.target).embed(tokens)

    def logits(self, states: Tensor) -> Tensor:
        """A head without an lm_head uses the target's. A whole model without one has tied embeddings."""
        return (self.net if "lm_head.weight" in self.net.weights or not self.taps else self.target).logits(states)

    def logits_after(self, nodes: list[tuple[TreeBuilder, Tokens]], states: Tensor) -> Tensor:
        """The logits of each node's children."""
        return self.logits(states)

    def tokens(self, columns: int) -> Tensor:
        """The target's token for each column of the logits, in ascending order."""
        offsets = self.net.weights["d2t"].long() if "d2t" in self.net.weights else 0
        return torch.arange(columns, device=self.net.weights.device) + offsets

    def branch(self, nodes: list[tuple[TreeBuilder, Tokens]], states: Tensor, topk: int) -> list[list[Tokens]]:
        """Gives each node its `topk` children, counting its tree's tolerance in favour of the preferred tokens."""
        logprobs = self.logits_after(nodes, states).log_softmax(1)
        insist(topk <= logprobs.shape[1], f"topk={topk} is more than the drafter's {logprobs.shape[1]} tokens")
        tokens, ranked = self.tokens(logprobs.shape[1]), logprobs
        preferred = [(row, token) for row, (tree, path) in enumerate(nodes) for token in tree.preferred(path)]
        if preferred:
            rows, wanted = torch.tensor(preferred, device=tokens.device).T.contiguous()
            columns = torch.searchsorted(tokens, wanted).clamp(max=len(tokens) - 1)
            known = tokens[columns] == wanted
            ranked = logprobs.clone()
            ranked[rows[known], columns[known]] += nodes[0][0].tolerance
        best, margins = top_k(ranked, topk)
        found = zip(nodes, tokens[best].tolist(), logprobs.gather(1, best).tolist(), margins.tolist(), strict=True)
        return [tree.branch(path, *children) for (tree, path), *children in found]

    @classmethod
    def check_layout(cls, config: CheckpointConfig) -> None:
        """Refuses a config.json that asks for maths that the oracle does not do."""
        config.only("speculators_model_type", *SPECULATORS_TYPES)
        config.only("parallel_drafting", False)
        own = f"{cls.kind.removesuffix('3')}_config"  # EAGLE-3's section is eagle_config
        for section in (config, config.section("transformer_layer_config"), config.section(own)):
            for name, value in cls.fixed.items():
                section.only(name, value)

    @classmethod
    def open_head(cls, config: CheckpointConfig, target: TargetModel, any_width: bool = False) -> Decoder:
        """A head's layers. With `any_width`, one that has its own embedding may be of another hidden size."""
        cls.check_layout(config)
        layer = config.section("transformer_layer_config")
        arch = read_decoder(layer if layer.values else config)
        weights = Weights(config.path.parent, target.weights.dtype, target.weights.device, usual_name)
        must_fit(config, "vocab_size", arch.vocab_size, target.arch.vocab_size)
        if not (any_width and "embed_tokens.weight" in weights):
            must_fit(config, "hidden_size", arch.width, target.arch.width)
        return Decoder(arch, weights)

    def expect(self, what: str, required: Shapes, optional: Shapes) -> Self:
        """Checks a head's tensors. Biases and q/k norms are optional, because configs do not state them reliably."""
        arch = self.net.arch
        extras = replace(arch, biased=PROJECTIONS, head_norms=True).shapes()
        extras = {name: shape for name, shape in extras.items() if name not in arch.shapes()}
        extras["embed_tokens.weight"] = (self.target.arch.vocab_size, arch.width)
        self.net.weights.expect(f"{what} for this target", required, extras | optional)
        return self

    def expect_with_vocabulary(self, config: CheckpointConfig, what: str, required: Shapes) -> Self:
        """As `expect`, for a head that may draft from a part of the target's vocabulary."""
        target, width = self.target.arch, self.net.arch.width
        columns = config.size("draft_vocab_size", target.vocab_size, most=target.vocab_size)
        optional: Shapes = {"lm_head.weight": (columns, width), "d2t": (columns,), "t2d": (target.vocab_size,)}
        if columns < target.vocab_size:
            required["d2t"] = (columns,)
        if (columns, width) != (target.vocab_size, target.width):
            required["lm_head.weight"] = (columns, width)
        self.expect(what, required, optional)
        tokens = self.tokens(columns)
        ascending = tokens[0] >= 0 and tokens[-1] < target.vocab_size and (tokens.diff() > 0).all()
        problem = "d2t must hold offsets that give ascending ids in the target's vocabulary"
        insist(ascending, f"{config.path.parent}: {problem}")
        return self


class Autoregressive(Drafter):
    """Drafts one level of the tree in each forward pass."""

    @abstractmethod
    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        """One forward pass. Its hidden states give the rows' logits, and their children's `features`."""

    def features(self, states: States) -> Tensor:
        return states(self.taps[0]) if self.taps else torch.empty(0)

    def prefill(self, tokens: Tensor, states: States) -> DraftPass:
        fed = tokens[1:] if self.shifted else tokens
        context = self.net.begin(len(fed))
        return DraftPass(context, self.feed(fed, self.features(states), context))

    def grow(self, prefill: DraftPass, trees: list[TreeBuilder], shape: TreeShape) -> None:
        context, topk = prefill.context, shape.topk
        positions = self.net.ids([tree.root - self.shifted for tree in trees])
        states, mask = prefill.states[positions], context.positions <= positions[:, None]
        nodes: list[tuple[TreeBuilder, Tokens]] = [(tree, ()) for tree in trees]
        for _ in range(shape.num_steps - 1):
            rows = {node: row for row, node in enumerate(nodes)}
            levels: dict[TreeBuilder, list[Tokens]] = {tree: [] for tree in trees}
            for (tree, _), children in zip(nodes, self.branch(nodes, states, topk), strict=True):
                levels[tree] += children
            nodes = [(tree, path) for tree in trees for path in tree.beam(levels[tree], topk)]
            parents = self.net.ids([rows[tree, path[:-1]] for tree, path in nodes])
            positions = positions[parents] + 1
            mask = torch.cat((mask[parents], mask.new_ones(len(nodes)).diag()), 1)
            context = self.net.extend(context, positions, mask)
            states = self.feed(self.net.ids([path[-1] for _, path in nodes]), states[parents], context)
        self.branch(nodes, states, topk)


@dataclass(frozen=True)
class Parallel(Drafter):
    """Drafts a chain in one pass over mask tokens."""

    mask_token: int

    @abstractmethod
    def predict(self, prefill: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        """[roots, num_steps, width]: the state that gives each draft."""

    def grow(self, prefill: DraftPass, trees: list[TreeBuilder], shape: TreeShape) -> None:
        roots, tokens = self.net.ids([tree.root for tree in trees]), self.net.ids([tree.token for tree in trees])
        paths: list[Tokens] = [()] * len(trees)
        for states in self.predict(prefill, roots, tokens, shape.num_steps).unbind(1):
            levels = self.branch(list(zip(trees, paths, strict=True)), states, shape.topk)
            paths = [tree.chained(level) for tree, level in zip(trees, levels, strict=True)]

    def run_blocks(self, prefill: DraftPass, starts: Tensor, tokens: Tensor, within: Tensor) -> Tensor:
        """Runs each row of `tokens` as a block that sees the slots before its start, and itself as `within` says."""
        blocks, length = tokens.shape
        past = prefill.context.positions < starts.repeat_interleave(length)[:, None]
        positions = starts[:, None] + torch.arange(length, device=starts.device)
        mask = torch.cat((past, within.new_ones(blocks).diag().kron(within)), 1)
        context = self.net.extend(prefill.context, positions.flatten(), mask)
        return self.net.run(self.embed(tokens.flatten()), context).view(blocks, length, self.net.arch.width)
