"""Every capacity that follows from the settings, derived once."""

import math
from dataclasses import dataclass

from specparity.engine.errors import insist
from specparity.engine.settings import Settings


@dataclass(frozen=True)
class Limits:
    max_len: int
    """The most tokens of a request, prompt included."""
    seats: int
    """Running requests, and the scratch seat."""
    lookahead: int
    """Positions that a step may write beyond those that the target holds."""
    overshoot: int
    """Positions beyond a request's last token that can be reserved before the host learns that it has ended."""
    positions: int
    """The length of a request's tables: whole pages of every cache."""
    pool_tokens: int
    token_budget: int
    """The target's rows in one step."""
    page_size: int

    @classmethod
    def of(cls, settings: Settings, model_limit: int) -> "Limits":
        max_len, shape, sequences = settings.max_model_len or model_limit, settings.shape, settings.max_num_seqs
        insist(max_len <= model_limit, f"max_model_len={max_len} is above the model's limit of {model_limit}")
        nodes, steps = shape.num_draft_tokens, shape.num_steps
        # The nodes with a parallel drafter's masks or the bonus token; or all the lanes of a draft tree.
        lookahead = max(nodes + steps, nodes + 1, 1 + max(steps - 1, 1) * shape.topk)
        overshoot = lookahead + (steps + 1) * settings.overlap
        positions = math.ceil((max_len + overshoot) / settings.state_interval) * settings.state_interval
        budget = settings.max_num_batched_tokens or max_len + sequences * max(nodes, shape.topk)
        insist(
            settings.chunk_size or budget >= max_len,
            f"max_num_batched_tokens={budget} is below max_model_len={max_len}, which needs a chunk_size",
        )
        return cls(
            max_len=max_len,
            seats=sequences + 1,
            lookahead=lookahead,
            overshoot=overshoot,
            positions=positions,
            pool_tokens=settings.max_total_tokens or sequences * positions,
            token_budget=min(budget, sequences * max(max_len, nodes, shape.topk)),
            page_size=settings.page_size,
        )

    @property
    def pool_pages(self) -> int:
        return self.pool_tokens // self.page_size

    @property
    def pool_slots(self) -> int:
        """With the scratch page's."""
        return (self.pool_pages + 1) * self.page_size

    def row_bound(self, extra_rows: int) -> int:
        """The largest batch that can occur, given the rows that the drafter adds to each request."""
        return self.token_budget + (self.seats - 1) * extra_rows
