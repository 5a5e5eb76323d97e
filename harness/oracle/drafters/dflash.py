"""DFlash: its KV is projected from the target's hidden states, and one block of mask tokens gives all drafts."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.harness.oracle.architecture import SLIDING, Architecture
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes
from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.drafters.base import DraftPass, Parallel, States
from specparity.harness.oracle.target import TargetModel

_SETTINGS = ("target_layer_ids", "mask_token_id", "mask_token", "causal", "block_size", "num_target_layers")


@dataclass(frozen=True)
class BlockDecoder(Decoder):
    causal: tuple[bool, ...] = ()
    """By layer: whether a row of the block is kept from seeing the rows after it."""

    def attention(self, index: int, x: Tensor, context: Context) -> Tensor:
        if self.causal[index]:
            own = context.positions[len(context.positions) - len(x) :, None]
            context = replace(context, visible=context.mask() & (context.positions <= own))
        return super().attention(index, x, context)


class DFlash(Parallel):
    kind, marker, noise = "dflash", "hidden_norm.weight", 0.35
    fixed: ClassVar = {
        "use_aux_hidden_state": True,
        "sample_from_anchor": False,
        "is_neox_style": True,
        "use_swa": False,
    }
    settings: ClassVar[tuple[str, ...]] = ()
    """The keys of `dflash_config` that a variant reads."""

    @classmethod
    def check_layout(cls, config: CheckpointConfig) -> None:
        """Also refuses unknown keys in `dflash_config`, where variants change the maths without adding a tensor."""
        super().check_layout(config)
        nested, beside = config.section("dflash_config"), config.path.with_name("mask_embedding.pt")
        for name, value in nested.values.items():
            nested.check(not value or name in (*_SETTINGS, *cls.fixed, *cls.settings), name, "is not supported")
        insist(not beside.exists(), f"{beside} is not supported: the mask must be a token of the vocabulary")
        layers = "aux_hidden_state_layer_ids" if config.get("speculators_model_type") else "target_layer_ids"
        for name in (layers, "mask_token_id"):
            stated = section_with(config, name).get(name) not in (None, [])
            insist(stated, f"{config.path}: a DFlash head that does not state {name} is not supported")

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        plain, depth, width = cls.open_head(config, target), target.arch.depth, target.arch.width
        net = BlockDecoder(plain.arch, plain.weights, causal=_causal_layers(config, plain.arch))
        if config.get("speculators_model_type"):
            taps = config.indices("aux_hidden_state_layer_ids", depth + 1)
        else:
            taps = tuple(
                index + 1 for index in section_with(config, "target_layer_ids").indices("target_layer_ids", depth)
            )
        mask = section_with(config, "mask_token_id").size("mask_token_id", least=0, most=target.arch.vocab_size - 1)
        required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("hidden_norm", "norm")}
        required["fc.weight"] = (width, len(taps) * width)
        return cls(net, target, taps, mask).completed(config, required)

    def completed(self, config: CheckpointConfig, required: Shapes) -> Self:
        """Checks the tensors, to which a variant adds its own."""
        return self.expect_with_vocabulary(config, "a DFlash head", required)

    def prefill(self, tokens: Tensor, states: States) -> DraftPass:
        x = self.net.norm("hidden_norm", self.net.project("fc", torch.cat([states(tap) for tap in self.taps], 1)))
        context = self.net.begin(len(x))
        for index in range(self.net.arch.depth):
            self.net.write_kv(index, x, context)
        return DraftPass(context, x)

    def predict(self, prefill: DraftPass, roots: Tensor, tokens: Tensor, num_steps: int) -> Tensor:
        block = torch.cat((tokens[:, None], roots.new_full((len(roots), num_steps), self.mask_token)), 1)
        everything = prefill.context.everything(num_steps + 1, num_steps + 1)
        return self.run_blocks(prefill, roots, block, everything)[:, 1:]


def section_with(config: CheckpointConfig, name: str) -> CheckpointConfig:
    """The part of the config that states `name`, or else its top level."""
    sections = map(config.section, ("dflash_config", "transformer_layer_config"))
    return next((section for section in sections if section.get(name) is not None), config)


def _causal_layers(config: CheckpointConfig, arch: Architecture) -> tuple[bool, ...]:
    """Sliding layers are causal within the block and full ones are not, unless a setting decides for all."""
    for name in ("is_causal", "causal"):
        if (section := section_with(config, name)).get(name) is not None:
            return (section.flag(name),) * arch.depth
    return tuple(kind == SLIDING and not config.flag("sliding_window_non_causal") for kind in arch.layer_types)
