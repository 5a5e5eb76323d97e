"""LoRA adapters in fixed slots, so that a graph keeps its addresses while adapters come and go."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.layers import Linear
from specparity.engine.runtime import Runtime

# A product's bits stay the same when its terms move by whole tensor-core steps, so slots start on those.
_ALIGNMENT = 16


class LoraAdapter:
    """A PEFT checkpoint as the factors of each module that it targets, with its scale folded in."""

    def __init__(self, checkpoint: Checkpoint, projections: list[Linear], max_rank: int) -> None:
        checkpoint.refuse("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "modules_to_save")
        self.identity, rank = checkpoint.digest, checkpoint.size("r")
        insist(rank <= max_rank, f"{checkpoint.folder} has rank {rank}, above max_lora_rank={max_rank}")
        scale = checkpoint.setting("lora_alpha") / (
            math.sqrt(rank) if checkpoint.setting("use_rslora", False) else rank
        )
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        unused = set(checkpoint.tensors)
        for linear in projections:
            for module, outputs in linear.parts.items():
                down, up = (f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB")
                if down in unused:
                    self.factors[module] = (
                        checkpoint.stored(down, rank, linear.weight.shape[1]),
                        checkpoint.stored(up, outputs, rank).double() * scale,
                    )
                    unused -= {down, up}
        insist(
            not unused, f"{checkpoint.folder} holds {min(unused, default='')}, which fits no projection of the target"
        )


class LoraSlots:
    """Slots count from 1; 0 is the base model. An adapter stays in its slot until another needs it."""

    def __init__(self, runtime: Runtime, projections: list[Linear], count: int, max_rank: int) -> None:
        self.runtime, self.projections, self.count, self.max_rank = runtime, projections, count, max_rank
        self.residents: dict[bytes, int] = {}
        for linear in projections if count else ():
            outputs, inputs = linear.weight.shape
            width = count * math.ceil(len(linear.parts) * max_rank / _ALIGNMENT) * _ALIGNMENT
            down = runtime.zeros(width, inputs, dtype=runtime.dtype)
            linear.lora = down, runtime.zeros(outputs, width, dtype=runtime.dtype)

    def acquire(self, adapter: LoraAdapter | None, busy: Collection[int]) -> int | None:
        """The adapter's slot, or None while running requests use them all."""
        if adapter is None:
            return 0
        if adapter.identity not in self.residents:
            slot = next(self._spare(busy), None)
            if slot is None:
                return None
            self.residents = {identity: held for identity, held in self.residents.items() if held != slot}
            self.residents[adapter.identity] = slot
            self.fill(slot, adapter)
        return self.residents[adapter.identity]

    def _spare(self, busy: Collection[int]) -> Iterator[int]:
        yield from (slot for slot in range(1, self.count + 1) if slot not in self.residents.values())
        yield from (slot for slot in self.residents.values() if slot not in busy)

    def fill(self, slot: int, adapter: LoraAdapter) -> None:
        for linear in self.projections:
            assert linear.lora is not None
            downs = linear.lora[0].chunk(self.count, 0)[slot - 1].zero_()
            ups = linear.lora[1].chunk(self.count, 1)[slot - 1].zero_()
            for part, (module, block) in enumerate(zip(linear.parts, ups.split([*linear.parts.values()]), strict=True)):
                if module in adapter.factors:
                    down, up = (self.runtime.send(factor.to(self.runtime.dtype)) for factor in adapter.factors[module])
                    ranks = slice(part * self.max_rank, part * self.max_rank + len(down))
                    downs[ranks].copy_(down)
                    block[:, ranks].copy_(up)

    def rows(self, adapters: Tensor, owners: Tensor) -> Tensor:
        """[T, slots, 1]: whether each row uses each slot."""
        return torch.eq(adapters[owners][:, None], self.runtime.arange(self.count) + 1)[..., None]
