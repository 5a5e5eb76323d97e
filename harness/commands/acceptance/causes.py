"""Known ways in which vLLM or SGLang runs a draft head otherwise than the oracle. They explain, and never excuse.

The rows were read from the sources of vLLM 0.35 and 0.36, and of SGLang 0.5.23 and 1.0.1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from specparity.harness.commands.acceptance.result import AcceptanceResult
from specparity.harness.oracle.checkpoint import CheckpointConfig
from specparity.harness.oracle.drafters.base import Drafter
from specparity.harness.oracle.drafters.dflash import BlockDecoder
from specparity.harness.oracle.drafters.eagle import EAGLE3_LAYERS, Eagle, Eagle3, default_eagle3_layers

Property = Callable[[Drafter, CheckpointConfig], bool]


def _has_bias(head: Drafter, config: CheckpointConfig) -> bool:
    return "fc.bias" in head.net.weights and bool(head.net.weights["fc.bias"].any())


def _lacks_bias(head: Drafter, config: CheckpointConfig) -> bool:
    return isinstance(head, Eagle) and "fc.bias" not in head.net.weights


def _layers_only_nested(head: Drafter, config: CheckpointConfig) -> bool:
    return _own_layers(head) and not config.get(EAGLE3_LAYERS)


def _layers_only_on_top(head: Drafter, config: CheckpointConfig) -> bool:
    return _own_layers(head) and not config.section("eagle_config").get(EAGLE3_LAYERS)


def _own_layers(head: Drafter) -> bool:
    return isinstance(head, Eagle3) and head.taps != default_eagle3_layers(head.target.arch)


def _own_embedding(head: Drafter, config: CheckpointConfig) -> bool:
    return isinstance(head, Eagle | Eagle3) and _differs_from_target(head, "embed_tokens.weight")


def _own_lm_head(head: Drafter, config: CheckpointConfig) -> bool:
    return isinstance(head, Eagle) and _differs_from_target(head, "lm_head.weight")


def _differs_from_target(head: Drafter, name: str) -> bool:
    """Whether the head's table is more than a float16 copy of the target's. Compared in groups, to spare memory."""
    own, target = head.net.weights.get(name), head.target.weights
    theirs = target.get(name if name in target else "embed_tokens.weight")
    if own is None or theirs is None or own.shape != theirs.shape:
        return False
    return not all(torch.allclose(a, b, atol=1e-6) for a, b in zip(own.split(1024), theirs.split(1024), strict=True))


def _residual_unstated(head: Drafter, config: CheckpointConfig) -> bool:
    return config.get("speculators_model_type") == "eagle3" and config.get("norm_before_residual") is None


def _normed_residual(head: Drafter, config: CheckpointConfig) -> bool:
    return isinstance(head, Eagle3) and head.norm_before_residual


def _norms_only_nested(head: Drafter, config: CheckpointConfig) -> bool:
    flags = ("fc_norm", "norm_output", "norm_before_residual")
    return isinstance(head, Eagle3) and any(getattr(head, flag) and not config.get(flag) for flag in flags)


def _causal_by_layer(head: Drafter, config: CheckpointConfig) -> bool:
    if not isinstance(head.net, BlockDecoder) or config.get("speculators_model_type") != "dflash":
        return False
    everywhere = not config.get("sliding_window_non_causal", True)
    return set(head.net.causal) != {config.section("transformer_layer_config").get("is_causal", everywhere)}


CAUSES: tuple[tuple[str, Property, str], ...] = (
    ("vLLM", _has_bias, "drops this head's fc.bias"),
    ("SGLang", _lacks_bias, "gives fc a bias, which stays random because this head stores none: store one of zeros"),
    ("vLLM", _layers_only_nested, f"reads the default layers: give {EAGLE3_LAYERS} at the top level too, each plus 1"),
    ("SGLang", _layers_only_on_top, f"reads the default layers: give {EAGLE3_LAYERS} in eagle_config too, each less 1"),
    ("SGLang", _own_embedding, "replaces this head's own embedding with the target's"),
    ("SGLang", _own_lm_head, "replaces this head's own lm_head with the target's"),
    ("vLLM", _residual_unstated, "takes norm_before_residual as true where a speculators config omits it: state it"),
    ("SGLang", _normed_residual, "does not implement this head's norm_before_residual"),
    ("vLLM", _norms_only_nested, "reads fc_norm, norm_output and norm_before_residual only at the config's top level"),
    ("SGLang", _norms_only_nested, "reads fc_norm and norm_output only at the config's top level"),
    ("vLLM", _causal_by_layer, "makes every layer causal if sliding_window_non_causal is false, and otherwise none"),
)
"""An engine, a property of the head's files, and what the engine does with such a head."""


def likely_causes(head: Drafter, origin: str | None) -> tuple[str, ...]:
    """The known causes that fit this head. `origin` names the engine; without it, every engine's are given."""
    config = CheckpointConfig.read(head.net.weights.folder / "config.json")
    return tuple(
        f"{engine} {does}"
        for engine, holds, does in CAUSES
        if (origin is None or engine.lower() in origin.lower()) and holds(head, config)
    )


@dataclass(frozen=True)
class Explained(AcceptanceResult):
    causes: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"likely_causes": self.causes}

    def as_text(self) -> str:
        return "\n".join([super().as_text(), *(f"Likely cause     {cause}" for cause in self.causes)])
