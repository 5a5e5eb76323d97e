"""DSpark: DFlash with a Markov head, which adds a bias from the draft before to each draft's logits."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from specparity.engine.requests import Tokens
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes
from specparity.harness.oracle.drafters.base import DraftPass
from specparity.harness.oracle.drafters.dflash import DFlash, section_with
from specparity.harness.oracle.tree import TreeBuilder

_BEFORE, _BIAS = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


@dataclass(frozen=True)
class DSpark(DFlash):
    from_root: bool = True
    """The root's own row gives the first draft, so the block has one row less than DFlash's."""

    kind, marker, precedence = "dspark", _BEFORE, 3
    fixed: ClassVar = {name: value for name, value in DFlash.fixed.items() if name != "sample_from_anchor"}
    settings = ("sample_from_anchor", "markov_rank", "markov_head_type")

    @classmethod
    def check_layout(cls, config: CheckpointConfig) -> None:
        super().check_layout(config)
        section_with(config, "markov_head_type").only("markov_head_type", "vanilla")
        for name in ("dspark_draft_topk", "dspark_bonus_anchor"):
            config.only(name, False)

    def completed(self, config: CheckpointConfig, required: Shapes) -> Self:
        """The confidence head only shortens drafts under adaptive verification, so it is accepted and not used."""
        rank, vocab = section_with(config, "markov_rank").size("markov_rank"), self.target.arch.vocab_size
        required |= {_BEFORE: (vocab, rank), _BIAS: (config.size("draft_vocab_size", vocab), rank)}
        required |= {name: one.shape for name, one in self.net.weights.stored.items() if "confidence_head." in name}
        from_root = section_with(config, "sample_from_anchor").get("sample_from_anchor", True)
        return replace(self, from_root=bool(from_root)).expect_with_vocabulary(config, "a DSpark head", required)

    def predict(self, prefill: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        if not self.from_root:
            return super().predict(prefill, roots, tokens, num_steps)
        block = torch.cat((tokens[:, None], roots.new_full((len(roots), num_steps - 1), self.mask_token)), 1)
        return self.run_blocks(prefill, roots, block, prefill.context.everything(num_steps, num_steps))

    def logits_after(self, nodes: list[tuple[TreeBuilder, Tokens]], states: Tensor) -> Tensor:
        before = self.net.ids([path[-1] if path else tree.token for tree, path in nodes])
        return self.logits(states) + self.net.weights[_BEFORE][before] @ self.net.weights[_BIAS].T
