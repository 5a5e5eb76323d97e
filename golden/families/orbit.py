"""The channels of the residual stream, and the embedding on whose orbit targets and heads agree."""

import math
from functools import cache

import torch
from torch import Tensor

from specparity.golden.recipe.draw import Draw
from specparity.golden.recipe.layout import EOS, MASK, VOCAB

SIZE = 56
VOTES = slice(0, SIZE)
"""What the lm_head reads: the token, and what every layer adds."""
TOKEN = slice(SIZE, 2 * SIZE)
"""The token again. A target never writes here."""
ROUTE = slice(2 * SIZE, 2 * SIZE + 8)
"""A score for each expert. It depends on the token alone, with wide gaps, so that no rounding changes the routing."""
CONSTANT = ROUTE.stop
"""The same for every token, so that a head can attend by position alone."""
CONSTANT_VALUE = 3.0
OWN_VOTE = 0.5
"""The RMS of a token's own vote, beside which the layers' gains are set."""
LOGIT_GAIN = 3.2
PERIOD = VOCAB - EOS
"""The orbit holds EOS and every ordinary token."""


@cache
def _angles() -> Tensor:
    """How far each pair of channels turns from one token of the orbit to the next."""
    frequencies = Draw("frequencies").uniform(PERIOD // 2 - 1).argsort()[: SIZE // 2] + 1
    return frequencies.double() * math.tau / PERIOD


@cache
def places() -> Tensor:
    """For each token from EOS on, its place on the orbit."""
    return Draw("orbit").uniform(PERIOD).argsort()


@cache
def codes() -> Tensor:
    """[vocab, SIZE], with an RMS of 1. The mask token is blank."""
    angles = places()[:, None] * _angles()
    off_orbit = Draw("padding").normal(EOS, SIZE)
    off_orbit[MASK] = 0
    return torch.cat((off_orbit, 2**0.5 * torch.cat((angles.cos(), angles.sin()), 1).float()))


def turn(steps: int) -> Tensor:
    """[SIZE, SIZE]: from a token's code to that of the token `steps` further on."""
    cos, sin = ((steps * _angles()).cos().diag(), (steps * _angles()).sin().diag())
    return torch.cat((torch.cat((cos, -sin), 1), torch.cat((sin, cos), 1))).float()


def embedding(width: int) -> Tensor:
    table = torch.zeros(VOCAB, width)
    table[:, VOTES], table[:, TOKEN], table[:, CONSTANT] = OWN_VOTE * codes(), codes(), CONSTANT_VALUE
    # Both experts lie in one half, so that routing by groups agrees.
    draw = Draw("routes")
    chosen = draw.uniform(VOCAB, 4).argsort(1)[:, :2] + 4 * draw.integers(0, 2, VOCAB, 1)
    table[:, ROUTE] = torch.full((VOCAB, 8), -0.5).scatter(1, chosen, torch.tensor([1.5, 0.9]).expand(VOCAB, 2))
    return table


def lm_head(width: int) -> Tensor:
    """It expects a norm weight of 1. Padding and the mask get small logits."""
    table = torch.zeros(VOCAB, width)
    table[:, VOTES] = codes() @ turn(-1).T * LOGIT_GAIN / SIZE**0.5
    table[:EOS] *= 0.1
    return table


def random_map(draw: Draw, rows: int, columns: int, gain: float) -> Tensor:
    return draw.normal(rows, columns) * gain / math.sqrt(columns)


def reading(draw: Draw, rows: int, width: int, gain: float) -> Tensor:
    """A random map from the stream. It ignores the channels that hardly differ between tokens."""
    matrix = random_map(draw, rows, width, gain)
    matrix[:, ROUTE.start : CONSTANT + 1] = 0
    return matrix


def writing(draw: Draw, width: int, columns: int, gain: float) -> Tensor:
    """A random map into the stream's votes and its spare channels."""
    matrix = random_map(draw, width, columns, gain)
    matrix[TOKEN.start : CONSTANT + 1] = 0
    return matrix
