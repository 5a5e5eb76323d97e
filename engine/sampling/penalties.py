"""Penalties at every node, counting the node's own ancestors."""

import torch
from torch import Tensor

from specparity.engine.ranking import take
from specparity.engine.rows import Batch
from specparity.engine.runtime import Runtime
from specparity.engine.sequence import Sequence
from specparity.engine.tree import Tree


def committed_counts(batch: Batch, starts: Tensor, vocab_size: int) -> Tensor:
    """[B, 1, V]: how often each token occurs from position `starts` up to the root."""
    positions = torch.arange(batch.tokens.shape[1], device=starts.device)
    counted = (positions >= starts[:, None]) & (positions <= batch.lengths[:, None])
    return starts.new_zeros(len(starts), vocab_size).scatter_add(1, batch.tokens, counted.long())[:, None]


def drafted_counts(tree: Tree, vocab_size: int) -> Tensor:
    """[B, N, V]: how often each token occurs on the way from the root to a node."""
    nodes = tree.ancestors[..., 1:]
    zeros = nodes.new_zeros(*tree.tokens.shape, vocab_size)
    return zeros.scatter_add(2, take(tree.tokens, nodes.clamp(min=0)), (nodes >= 0).long())


def penalize(runtime: Runtime, sequences: list[Sequence], batch: Batch, tree: Tree, logits: Tensor) -> Tensor:
    samplings = [sequence.request.sampling for sequence in sequences]
    values = [(one.repetition_penalty, one.frequency_penalty, one.presence_penalty) for one in samplings]
    repetition, frequency, presence = runtime.upload(values, torch.float64).T[..., None, None]
    starts = runtime.upload([len(sequence.request.prompt) for sequence in sequences])
    drafted = drafted_counts(tree, logits.shape[-1])
    anywhere = committed_counts(batch, torch.zeros_like(starts), logits.shape[-1]) + drafted
    in_output = committed_counts(batch, starts, logits.shape[-1]) + drafted
    logits = logits.where(anywhere == 0, torch.where(logits > 0, logits / repetition, logits * repetition))
    return logits.sub(frequency * in_output).sub(presence * (in_output > 0))
