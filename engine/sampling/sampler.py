"""The target's choice at every node. Accepting is then the same walk for greedy and sampled requests."""

import torch
from torch import Tensor

from specparity.engine.requests import Sampling
from specparity.engine.rows import Batch
from specparity.engine.runtime import Runtime
from specparity.engine.sampling.draws import draws
from specparity.engine.sampling.masks import Masks
from specparity.engine.sampling.penalties import penalize
from specparity.engine.sequence import Sequence
from specparity.engine.tree import Tree


def distribution(runtime: Runtime, samplings: list[Sampling], logits: Tensor) -> Tensor:
    """[B, N, V] probabilities after temperature, top-k and top-p."""
    vocab_size = logits.shape[-1]
    values = [(one.temperature or 1.0, one.top_k or vocab_size, one.top_p) for one in samplings]
    temperature, top_k, top_p = runtime.upload(values, torch.float64).T[..., None, None]
    ranked, order = (logits.double() / temperature).sort(dim=-1, descending=True, stable=True)
    shares = ranked.masked_fill(runtime.arange(vocab_size) >= top_k, -torch.inf).softmax(-1)
    # Rounding can bring the sum to 1 early, and a top_p of 1 must cut nothing.
    shares = shares.masked_fill((shares.cumsum(-1) - shares >= top_p) & (top_p < 1), 0)
    return torch.empty_like(shares).scatter(-1, order, shares / shares.sum(-1, keepdim=True))


def drafted_children(tree: Tree, vocab_size: int) -> Tensor:
    """[B, N, V]: whether a node has a child with that token."""
    batch, nodes = tree.tokens.shape
    places = tree.parents * vocab_size + tree.tokens
    counts = places.new_zeros(batch, nodes * vocab_size).scatter_add(1, places, tree.drafts.long())
    return counts.view(batch, nodes, vocab_size) > 0


def first_above(cumulative: Tensor, draw: Tensor) -> Tensor:
    """The first token whose cumulative mass exceeds the draw, which is never one of no mass. V if there is none."""
    return (cumulative <= draw[..., None]).sum(-1)


def verify_by_sampling(probabilities: Tensor, drafted: Tensor, uniform: Tensor) -> Tensor:
    """Drafts are point masses, so each is accepted with the target's probability of it, and the rest is resampled."""
    vocab_size = probabilities.shape[-1]
    accepted = first_above((probabilities * drafted).cumsum(-1), uniform[..., 0])
    rest = (probabilities * ~drafted).cumsum(-1)
    resampled = first_above(rest, uniform[..., 1] * rest[..., -1])
    choices = accepted.where(accepted < vocab_size, resampled)
    # Where the drafts hold all the mass, rounding can leave a draw above their sum.
    return choices.where(choices < vocab_size, probabilities.argmax(-1))


class Sampler:
    def __init__(self, runtime: Runtime, seats: int, vocab_size: int) -> None:
        self.runtime, self.masks = runtime, Masks(runtime, seats, vocab_size)

    def choose(self, sequences: list[Sequence], batch: Batch, tree: Tree, logits: Tensor) -> Tensor:
        """[B, N, V] to [B, N]. The work that no request of the batch asks for is left out."""
        samplings = [sequence.request.sampling for sequence in sequences]
        if any(sampling.penalized for sampling in samplings):
            logits = penalize(self.runtime, sequences, batch, tree, logits.double())
        if any(sequence.request.constraint for sequence in sequences):
            logits = logits.masked_fill(self.masks.forbidden(batch.seats, tree), -torch.inf)
        choices = logits.argmax(-1)
        if all(sampling.greedy for sampling in samplings):
            return choices
        greedy = self.runtime.upload([sampling.greedy for sampling in samplings], torch.bool)
        return choices.where(greedy[:, None], self.sample(sequences, batch, tree, logits))

    def sample(self, sequences: list[Sequence], batch: Batch, tree: Tree, logits: Tensor) -> Tensor:
        probabilities = distribution(self.runtime, [sequence.request.sampling for sequence in sequences], logits)
        uniform = draws(self.runtime, sequences, batch.lengths[:, None] + tree.depths + 1)
        return verify_by_sampling(probabilities, drafted_children(tree, logits.shape[-1]), uniform)

    def advance(self, sequences: list[Sequence], batch: Batch, tokens: Tensor, counts: Tensor) -> None:
        if any(sequence.request.constraint for sequence in sequences):
            self.masks.advance(batch.seats, tokens, counts)
