"""The MTP head inside a target's own checkpoint, in the layout of Qwen or of DeepSeek and GLM.

Its decoder layer is one more of the target's, and runs on transformers' code for that layer.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.harness.core.features import BLANK_FIRST_EMBEDDING
from specparity.harness.oracle.architecture import FULL, Architecture
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes, Weights
from specparity.harness.oracle.decoder import Context, Decoder
from specparity.harness.oracle.drafters.base import Autoregressive
from specparity.harness.oracle.target import TargetModel
from specparity.harness.oracle.transformers_target import TransformersModel, cache_keyword, stacked, text_section

HEAD_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_QWEN = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj", "norm": "shared_head.norm"}
"""The tensors under `mtp.`, and DeepSeek's name for each."""
_NORMS = ("enorm", "hnorm", "shared_head.norm")
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")
"""DeepSeek and GLM store the target's two tables again. Engines share the target's, and so do we."""


def head_weights(target: TargetModel) -> Weights:
    """The head's tensors under DeepSeek's names. None are stored if the target has no head."""
    like, appended = target.weights, f"model.layers.{target.arch.depth}."

    def renamed(name: str) -> str:
        if name.startswith("mtp."):
            module, _, tensor = name.removeprefix("mtp.").removeprefix("layers.0.").rpartition(".")
            return f"{_QWEN.get(module, module)}.{tensor}"
        return name.removeprefix(appended) if name.startswith(appended) else ""

    weights = Weights(like.folder, like.dtype, like.device, renamed)
    weights.stored = {name: one for name, one in weights.stored.items() if name not in ("", *_COPIES)}
    return weights


def refuse_unreadable_head(config: CheckpointConfig) -> None:
    """Refuses from the target's config.json alone."""
    text = text_section(config)
    for name in HEAD_COUNTS:
        text.only(name, 1)
    config.check(not config.get("quantization_config"), "quantization_config", "is not supported for an MTP head")
    text.check(not text.get("index_topk"), "index_topk", "is not supported: no MTP head with sparse attention is read")


def bookkeeper(target: TargetModel, weights: Weights) -> Decoder:
    """A `Decoder` without layers, which only keeps positions and masks for a head that runs on other code."""
    sizes = target.arch
    return Decoder(Architecture(sizes.width, 1, 1, sizes.width, 0, sizes.vocab_size, 0, (), False, (FULL,), 0), weights)


def additive(mask: Tensor, like: Tensor) -> Tensor:
    """A [rows, slots] mask as transformers' attention takes it."""
    return like.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(like.dtype).min)[None, None]


@dataclass(frozen=True)
class _ContextCache:
    """As much of transformers' `Cache` as an attention layer uses."""

    context: Context

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if earlier := self.context.cache.get(0):
            keys, values = torch.cat((earlier[0], keys), 2), torch.cat((earlier[1], values), 2)
        self.context.cache[0] = keys, values
        return keys, values


@dataclass(frozen=True)
class InnerMtp(Autoregressive):
    target: TransformersModel
    appended: bool
    """It is stored as a layer after the target's last, as in DeepSeek and GLM."""

    shifted = True

    @classmethod
    def load(cls, config: CheckpointConfig, target: TargetModel) -> Self:
        weights, folder = head_weights(target), config.path.parent
        if not (weights.stored and isinstance(target, TransformersModel)):
            raise InputError(
                f"{folder} holds no MTP head in a layout that the oracle reads; name a drafter with --draft"
            )
        refuse_unreadable_head(config)
        appended = not any(one.name.startswith("mtp.") for one in weights.stored.values())
        head = cls(bookkeeper(target, weights), target, (-1,), appended)
        weights.expect("an MTP head of this target", head._stored_shapes(), {})
        return head

    def _outline(self) -> Any:
        """The head's modules without weights. Its layer is like the target's last one with full attention."""
        layers, config, width = self.target.outline.get_decoder().layers, self.target.config, self.target.arch.width
        kinds = getattr(config, "layer_types", None) or [FULL] * len(layers)
        insist(FULL in kinds, f"{self.net.weights.folder}: an MTP head needs a target with {FULL} layers")
        index = max(index for index, kind in enumerate(kinds) if kind == FULL)
        with torch.device("meta"):
            layer = type(layers[index])(config, index)
            norms = [type(layer.input_layernorm)(width, eps=config.rms_norm_eps) for _ in _NORMS]
            layer.enorm, layer.hnorm, layer.shared_head = *norms[:2], torch.nn.ModuleDict({"norm": norms[2]})
            layer.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        return layer

    def _parts(self, name: str, experts: int) -> list[list[str]]:
        """For a tensor that transformers keeps for all experts together: each expert's tensors in the checkpoint."""
        module, _, last = name.rpartition(".")
        if name in self.net.weights or not module.endswith("experts"):
            return []
        projections = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        return [[f"{module}.{expert}.{one}.weight" for one in projections] for expert in range(experts)]

    def _stored_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, tensor in self._outline().state_dict().items():
            parts = self._parts(name, len(tensor))
            shapes |= {one: (tensor.shape[1] // len(own), tensor.shape[2]) for own in parts for one in own}
            shapes |= {} if parts else {name: tuple(tensor.shape)}
        return shapes

    @cached_property
    def _layer(self) -> Any:
        layer, weights, tensors = self._outline(), self.net.weights, {}
        for name, tensor in layer.state_dict().items():
            parts = [torch.cat([weights[one] for one in own]) for own in self._parts(name, len(tensor))]
            tensors[name] = torch.stack(parts) if parts else weights[name]
        weights.unload("")
        layer.load_state_dict(tensors, assign=True)
        return layer.eval().requires_grad_(False)

    def feed(self, tokens: Tensor, features: Tensor, context: Context) -> Tensor:
        layer, embedded = self._layer, self.target.embed(tokens)
        positions = context.positions[len(context.positions) - len(tokens) :]
        if self.appended and BLANK_FIRST_EMBEDDING in self.conventions:
            embedded = embedded * (positions > 0)[:, None]
        x = layer.eh_proj(torch.cat((layer.enorm(embedded), layer.hnorm(features)), 1))[None]
        x = layer(
            x,
            attention_mask=additive(context.mask(), x),
            position_embeddings=self._rotation(x, positions),
            **{cache_keyword(layer): _ContextCache(context)},
        )
        normed: Tensor = layer.shared_head.norm(x[0])
        return normed

    def kv(self, context: Context) -> Tensor | None:
        return stacked(context.cache, self.target.config)

    def _rotation(self, x: Tensor, positions: Tensor) -> Any:
        """A multimodal rotary embedding takes a position for each of its three axes. In text they are equal."""
        rotary = self.target.model.get_decoder().rotary_emb
        return rotary(x, positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions[None])
