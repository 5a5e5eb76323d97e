"""N-gram lookup: what followed the last time that the newest tokens occurred."""

import torch
from torch import Tensor

from specparity.engine.drafters.protocol import DraftContext
from specparity.engine.rows import Batch, Span
from specparity.engine.tree import Tree

LONGEST_MATCH = 3


class NGram:
    shifted = False
    taps: tuple[int, ...] = ()
    extra_rows = 0
    cache = None

    def __init__(self, context: DraftContext) -> None:
        self.runtime, self.steps = context.runtime, context.shape.num_steps

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        return span.offsets[:, None]

    def match_ends(self, batch: Batch) -> Tensor:
        """[B]: where the longest match ends, the latest among equals. The root's own position if there is none."""
        ends, roots = self.runtime.arange(batch.tokens.shape[1]), batch.lengths[:, None]
        matching, found = ends < roots, batch.lengths
        for back in range(LONGEST_MATCH):
            wanted = batch.tokens.gather(1, (roots - back).clamp(min=0))
            matching = matching & (ends >= back) & (batch.tokens.roll(back, 1) == wanted)
            found = torch.where(matching.any(1), (ends * matching).amax(1), found)
        return found

    def draft(self, batch: Batch) -> Tree:
        ends = self.match_ends(batch)
        drafts = batch.tokens.gather(1, ends[:, None] + 1 + self.runtime.arange(self.steps))
        chain = Tree.chain(batch.roots, drafts, torch.zeros_like(drafts, dtype=self.runtime.wide))
        return chain._replace(sizes=1 + (batch.lengths - ends).clamp(max=self.steps))


load = NGram
