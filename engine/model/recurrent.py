"""A gated delta layer. Every row's state follows from its parent's, so a tree can be rolled back to any node."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specparity.engine.model.layers import Loader, Pass
from specparity.engine.ranking import take


class GatedDelta:
    """A state is the convolution's window and the matrices S, flattened into `width` numbers."""

    def __init__(self, loader: Loader, prefix: str, index: int) -> None:
        checkpoint, hidden = loader.checkpoint, loader.config.hidden
        self.runtime, self.index, self.eps = loader.runtime, index, loader.config.eps
        self.heads, self.dim = checkpoint.size("linear_num_heads"), checkpoint.size("linear_head_dim")
        self.channels, taps = 3 * self.heads * self.dim, checkpoint.size("linear_conv_kernel_dim")
        self.input = loader.linear(f"{prefix}.in_proj", self.channels + 2 * self.heads, hidden)
        self.taps = loader.weight(f"{prefix}.conv.weight", self.channels, taps).unbind(1)
        self.out = loader.linear(f"{prefix}.out_proj", hidden, self.heads * self.dim)
        self.unit = torch.full((self.dim,), self.dim**-0.5, dtype=self.runtime.wide, device=self.runtime.device)
        self.sizes = [(taps - 1) * self.channels, self.heads * self.dim**2]
        self.width = sum(self.sizes)

    def windows(self, inputs: Tensor, parents: Tensor, earlier: Tensor) -> Tensor:
        """[B, R, taps, channels]: each row's input after those of its nearest ancestors, then of `earlier` tokens."""
        batch, before = earlier.shape[:2]
        lead = (self.runtime.arange(before) - 1).expand(batch, -1)
        previous = torch.cat([lead, parents + before], 1)
        hops = [(self.runtime.arange(parents.shape[1]) + before).expand(batch, -1)]
        for _ in range(before):
            hops.insert(0, previous.gather(1, hops[0]))
        return take(torch.cat([earlier, inputs], 1), torch.stack(hops, -1))

    def _unit_length(self, x: Tensor) -> Tensor:
        return self.runtime.kernels.rms_norm(x.reshape(-1, self.dim), self.unit, self.eps).view(x.shape)

    def __call__(self, x: Tensor, current: Pass) -> Tensor:
        assert current.initial_states is not None
        span, parents = current.rows.span, current.rows.parents
        rectangle = (span.qo_indptr[:-1, None] + self.runtime.arange(parents.shape[1])).clamp(max=len(x) - 1)
        projected = self.input(x).to(self.runtime.wide)[rectangle]
        inputs, decay, beta = projected.split([self.channels, self.heads, self.heads], -1)
        earlier, matrices = current.initial_states[:, self.index].split(self.sizes, 1)

        windows = self.windows(inputs, parents, earlier.unflatten(1, (-1, self.channels)))
        first, *rest = (window * tap for window, tap in zip(windows.unbind(2), self.taps, strict=True))
        q, k, v = F.silu(sum(rest, first)).unflatten(-1, (3, self.heads, self.dim)).unbind(2)
        out, matrices = self.runtime.kernels.delta_rule(
            self._unit_length(q),
            self._unit_length(k),
            v.contiguous(),
            (decay + 2).sigmoid().contiguous(),
            beta.sigmoid().contiguous(),
            parents.contiguous(),
            matrices.unflatten(1, (self.heads, self.dim, self.dim)).contiguous(),
        )
        states = torch.cat([windows[:, :, 1:].flatten(2), matrices.flatten(2)], -1)
        current.states.append(states[span.owners, span.offsets])
        return self.out(out[span.owners, span.offsets].flatten(1).to(x.dtype))
