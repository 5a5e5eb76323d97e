"""EAGLE, EAGLE-3 and MTP: heads that draft from a token's embedding and the hidden state before it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from specparity.engine.errors import insist
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes
from specparity.harness.oracle.decoder import Context
from specparity.harness.oracle.drafters.assistant import GemmaAssistant
from specparity.harness.oracle.drafters.base import Autoregressive, Drafter, States
from specparity.harness.oracle.drafters.inner_mtp import InnerMtp
from specparity.harness.oracle.target import Sizes, TargetModel

EAGLE3_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
EAGLE3_LAYERS = "eagle_aux_hidden_state_layer_ids"


class Eagle(Autoregressive):
    kind, marker, noise, shifted = "eagle", "fc.weight", 0.7, True
    precedence = 1  # later heads have an fc too
    fixed: ClassVar = dict.fromkeys((*EAGLE3_NORMS, "layernorms"), False)

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        net, width = cls.open_head(config, target), target.arch.width
        required = net.arch.shapes() | {"fc.weight": (width, 2 * width)}
        del required["layers.0.input_layernorm.weight"]
        optional: Shapes = {"fc.bias": (width,), "lm_head.weight": (target.arch.vocab_size, width)}
        return cls(net, target, (-1,)).expect("an EAGLE head", required, optional)

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        x = self.net.project("fc", torch.cat((self.embed(tokens), features), 1))
        x = self.net.feed_forward(0, x + self.net.attention(0, x, context), context)
        for index in range(1, self.net.arch.depth):
            x = self.net.layer(index, x, context)
        return x


class Mtp(Autoregressive):
    kind, marker, noise, shifted = "mtp", "eh_proj.weight", 0.7, True

    @classmethod
    def layout_of(cls, config: CheckpointConfig, target: TargetModel) -> type[Drafter]:
        if config.get("backbone_hidden_size"):
            return GemmaAssistant
        return InnerMtp if config.path.parent == target.weights.folder else cls

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        net, width = cls.open_head(config, target), target.arch.width
        required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "norm")}
        return cls(net, target, (-1,)).expect("an MTP head", required | {"eh_proj.weight": (width, 2 * width)}, {})

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        joined = torch.cat((self.net.norm("enorm", self.embed(tokens)), self.net.norm("hnorm", features)), 1)
        return self.net.run(self.net.project("eh_proj", joined), context)


@dataclass(frozen=True)
class Eagle3(Autoregressive):
    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool

    kind, marker, noise, shifted = "eagle3", "layers.0.hidden_norm.weight", 0.7, True
    fixed: ClassVar = {
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
    }

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        net, nested = cls.open_head(config, target, any_width=True), config.section("eagle_config")
        width, depth = net.arch.width, net.arch.depth
        insist(depth == 1, f"{config.path.parent}: EAGLE-3 heads with num_hidden_layers={depth} are not supported")
        norms: dict[str, Any] = {name: config.flag(name) or nested.flag(name) for name in EAGLE3_NORMS}
        head = cls(net, target, _eagle3_layers(config, target.arch), **norms)
        joined = len(head.taps) * target.arch.width
        required = net.arch.shapes(attention_reads=2) | {"fc.weight": (width, joined)}
        required |= {"layers.0.hidden_norm.weight": (width,), "norm.weight": (width,)}
        if head.norm_before_fc:
            required["input_norm.weight"] = (joined,)
        if head.fc_norm:
            required |= {f"fc_norm.{index}.weight": (target.arch.width,) for index in range(len(head.taps))}
        return head.expect_with_vocabulary(config, "an EAGLE-3 head", required)

    def features(self, states: States) -> Tensor:
        joined = torch.cat([states(layer) for layer in self.taps], 1)
        if self.norm_before_fc:
            joined = self.net.norm("input_norm", joined)
        if self.fc_norm:
            parts = joined.chunk(len(self.taps), 1)
            joined = torch.cat([self.net.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)], 1)
        return self.net.project("fc", joined)

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        normed = self.net.norm("layers.0.hidden_norm", features)
        joined = torch.cat((self.net.norm("layers.0.input_layernorm", self.embed(tokens)), normed), 1)
        x = (normed if self.norm_before_residual else features) + self.net.attention(0, joined, context)
        x = self.net.feed_forward(0, x, context)
        return self.net.norm("norm", x) if self.norm_output else x

    def logits(self, states: Tensor) -> Tensor:
        return super().logits(states if self.norm_output else self.net.norm("norm", states))


def default_eagle3_layers(target: Sizes) -> tuple[int, ...]:
    return 2, target.depth // 2, target.depth - 3


def _eagle3_layers(config: CheckpointConfig, target: Sizes) -> tuple[int, ...]:
    """The layers whose inputs it reads. Under `eagle_config` the ids name outputs, so they are one less."""
    name = EAGLE3_LAYERS
    inputs = config.indices(name, target.depth + 1)
    outputs = tuple(index + 1 for index in config.section("eagle_config").indices(name, target.depth))
    config.check(not inputs or not outputs or inputs == outputs, name, "names other layers than eagle_config does")
    config.check(inputs or outputs or target.depth >= 3, name, f"is needed for a target of {target.depth} layers")
    return inputs or outputs or default_eagle3_layers(target)
