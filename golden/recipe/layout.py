"""Sizes, and what each channel of the residual stream carries.

Giving channels a meaning is what lets every drafter be written down from the target's weights, with no training.
"""

from typing import Final

from torch import Tensor

Weights = dict[str, Tensor]

VOCAB: Final = 256
PAD, MASK, EOS = 0, 1, 2
FIRST_WORD: Final = 3

WIDTH: Final = 128
LAYERS: Final = 4
HEADS: Final = 4
KV_HEADS: Final = 2
HEAD_DIM: Final = 64
MLP: Final = 256
ROPE_THETA: Final = 10000.0
EPS: Final = 1e-6

WINDOW: Final = 12
EXPERTS, EXPERTS_PER_TOKEN, EXPERT_MLP = 4, 2, 64
INDEX_TOPK, INDEX_DIM = 8, 8
LINEAR_HEADS, LINEAR_DIM, CONV_KERNEL = 2, 16, 4

CONSTANT: Final = 0  # the same for every token and never written, so a head can attend by position alone
CONSTANT_VALUE: Final = 3.0
FILLER: Final = 1  # brings the mask token, which is otherwise blank, to RMS 1
TOKEN: Final = slice(2, 64)  # the embedding
OWN: Final = slice(64, 84)  # layer 0: mostly a function of the current token
CONTEXT: Final = slice(84, 108)  # layer 0: what attention found in the whole context
PREVIOUS: Final = slice(108, 128)  # last layer: the previous position's OWN

WORK: Final = slice(OWN.start, CONTEXT.stop)
STATE: Final = slice(OWN.start, WIDTH)
FREE: Final = slice(TOKEN.start, WIDTH)
ALL: Final = slice(None)


def head(index: int) -> slice:
    """The rows of one head in a q, k or v projection, or its columns in an o projection."""
    return slice(index * HEAD_DIM, (index + 1) * HEAD_DIM)
