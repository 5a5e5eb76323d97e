"""Top-k with a fixed rule for ties, and the routing made of it: MoE experts, and a sparse indexer's positions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from specparity.engine.requests import Tokens


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k best columns in ascending order, and their margin over the next. Ties go to the lowest column."""
    best = pad(scores.topk(min(k + 1, scores.shape[1])).values, (0, 1), value=-math.inf)
    last = best[:, k - 1 : k]
    above, tied = scores > last, scores == last
    kept = above | (tied & (tied.cumsum(-1) <= k - above.sum(-1, keepdim=True)))
    margin = (best[:, k - 1] - best[:, k]).masked_fill(best[:, k] == -math.inf, math.inf)
    return kept.nonzero()[:, 1].view(-1, k), margin


class Router:
    """Makes and records one pass's routing. The first rows can be `forced` to an engine's, to follow its near-ties."""

    def __init__(self, rows: int, width: int, forced: tuple[Tokens, ...], like: Tensor) -> None:
        impossible = (-1,) * width
        table = [row if len(row) == width else impossible for row in forced]
        self._forced = torch.tensor(table, dtype=torch.long, device=like.device).view(len(table), width)
        self.choices = self._forced.new_empty(rows, 0)
        self.regret = like.new_zeros(rows)
        self.margin = like.new_full((rows,), math.inf)

    def choose(self, scores: Tensor, k: int) -> Tensor:
        """A mask of the chosen columns. A column that scores -inf is never chosen."""
        columns = scores.shape[1]
        scores = pad(scores, (0, k), value=-math.inf)
        possible = scores > -math.inf
        best, margin = top_k(scores, k)
        chosen = torch.zeros_like(possible).scatter(1, best, True) & possible
        self.margin = self.margin.minimum(margin)
        if rows := len(self._forced):
            chosen[:rows] = self._force(scores[:rows], chosen[:rows], k)
        ascending, _ = top_k(chosen.to(scores.dtype), k)
        self.choices = torch.cat((self.choices, ascending.masked_fill(~possible.gather(1, ascending), -1)), 1)
        return chosen[:, :columns]

    def _force(self, scores: Tensor, own: Tensor, k: int) -> Tensor:
        """Takes each valid forced row. Its regret is how far its worst choice scores below the best one left out."""
        start = self.choices.shape[1]
        wanted = self._forced[:, start : start + k]
        columns = torch.arange(scores.shape[1], device=scores.device)
        chosen = (wanted[:, :, None] == columns).any(1) & (scores > -math.inf)
        valid = (chosen.sum(1) == own.sum(1)) & ((wanted != -1).sum(1) == own.sum(1))
        shortfall = scores.masked_fill(chosen, -math.inf).amax(1) - scores.masked_fill(~chosen, math.inf).amin(1)
        self.regret[: len(own)] = self.regret[: len(own)].maximum(shortfall.masked_fill(~valid, math.inf))
        return torch.where(valid[:, None], chosen, own)
