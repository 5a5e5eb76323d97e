"""What published DFlash heads add to the plain one: causal layers, and a vocabulary of their own."""

from dataclasses import dataclass, replace

from torch import Tensor

from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.drafters import DFlash


@dataclass(frozen=True)
class BlockDecoder(Decoder):
    causal: tuple[bool, ...] = ()
    """By layer: whether a row of the block is kept from seeing the rows after it."""

    def attention(self, index: int, x: Tensor, context: Context) -> Tensor:
        if self.causal[index]:
            own = context.positions[len(context.positions) - len(x) :, None]
            context = replace(context, sight=context.sight & (context.positions <= own))
        return super().attention(index, x, context)


class MappedDFlash(DFlash):
    def tokens(self, columns: int) -> Tensor:
        return super().tokens(columns) + (self.net.weights["d2t"].long() if "d2t" in self.net.weights else 0)
