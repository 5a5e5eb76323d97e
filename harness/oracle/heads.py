"""Opening each kind of drafter: its layouts on disk, and whether it fits the target."""

from dataclasses import replace
from pathlib import Path

import torch

from specparity.engine.errors import insist
from specparity.harness.oracle.architecture import LINEAR, PROJECTIONS, Architecture, Shapes, read_decoder
from specparity.harness.oracle.config import Config
from specparity.harness.oracle.decoder import Decoder
from specparity.harness.oracle.drafters import DFlash, DraftModel, Eagle, Eagle3, Mtp, Pard
from specparity.harness.oracle.target import open_model
from specparity.harness.oracle.weights import Weights

EAGLE3_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
ALIASES = (("midlayer.", "layers.0."), ("transformer.", "layers.0."), ("fusion_fc.", "fc."))


def drafter_kind(folder: Path) -> str:
    """Told from the tensors, because heads often name their target's architecture as their own."""
    config = Config.read(folder / "config.json")
    config.only("speculators_model_type", "eagle", "eagle3")
    weights = Weights(folder, torch.float32, "cpu", _rename)
    signs = {"layers.0.hidden_norm": "eagle3", "eh_proj": "mtp", "hidden_norm": "dflash", "fc": "eagle"}
    whole = "draft_model" if config.get("pard_token") is None else "pard"
    return next((kind for name, kind in signs.items() if f"{name}.weight" in weights), whole)


def open_eagle(folder: Path, target: Decoder) -> Eagle:
    config, net = _open_head(folder, target)
    for name in (*EAGLE3_NORMS, "layernorms"):
        config.only(name, False)
    width = net.arch.width
    required = net.arch.shapes() | {"fc.weight": (width, 2 * width)}
    del required["layers.0.input_layernorm.weight"]
    optional: Shapes = {"fc.bias": (width,), "lm_head.weight": (target.arch.vocab_size, width)}
    _expect(net, target, "an EAGLE head", required, optional)
    return Eagle(net, target)


def open_eagle3(folder: Path, target: Decoder) -> Eagle3:
    config, net = _open_head(folder, target, same_width=False)
    nested = config.section("eagle_config")
    for section in (config, nested):
        section.only("use_aux_hidden_state", True)
        section.only("use_input_layernorm_in_first_layer", True)
        section.only("use_last_layernorm", True)
        section.only("use_mtp_layernorm", False)
    insist(net.arch.depth == 1, f"{folder}: EAGLE-3 heads with num_hidden_layers={net.arch.depth} are not supported")
    norms = {name: config.flag(name) or nested.flag(name) for name in EAGLE3_NORMS}
    head = Eagle3(net, target, _eagle3_layers(config, target.arch), **norms)
    width, joined, vocab_size = net.arch.width, len(head.layers) * target.arch.width, target.arch.vocab_size
    columns = config.size("draft_vocab_size", vocab_size, most=vocab_size)
    required = net.arch.shapes(attention_reads=2) | {"fc.weight": (width, joined)}
    required |= {"layers.0.hidden_norm.weight": (width,), "norm.weight": (width,)}
    optional: Shapes = {"lm_head.weight": (columns, width), "d2t": (columns,), "t2d": (vocab_size,)}
    if columns < vocab_size:
        required["d2t"] = (columns,)
    if (columns, width) != (vocab_size, target.arch.width):
        required["lm_head.weight"] = (columns, width)
    if head.norm_before_fc:
        required["input_norm.weight"] = (joined,)
    if head.fc_norm:
        required |= {f"fc_norm.{index}.weight": (target.arch.width,) for index in range(len(head.layers))}
    _expect(net, target, "an EAGLE-3 head", required, optional)
    tokens = head.tokens(columns)
    ascending = tokens[0] >= 0 and tokens[-1] < vocab_size and (tokens.diff() > 0).all()
    insist(ascending, f"{folder}: d2t must hold offsets that give ascending ids in the target's vocabulary")
    return head


def _eagle3_layers(config: Config, target: Architecture) -> tuple[int, ...]:
    """The layers whose inputs it reads. Under `eagle_config` the ids name outputs, so they are one less."""
    name = "eagle_aux_hidden_state_layer_ids"
    inputs = config.indices(name, target.depth + 1)
    outputs = tuple(index + 1 for index in config.section("eagle_config").indices(name, target.depth))
    config.check(not inputs or not outputs or inputs == outputs, name, "names other layers than eagle_config does")
    config.check(inputs or outputs or target.depth >= 3, name, f"is needed for a target of {target.depth} layers")
    return inputs or outputs or (2, target.depth // 2, target.depth - 3)


def open_mtp(folder: Path, target: Decoder) -> Mtp:
    _, net = _open_head(folder, target)
    width = net.arch.width
    required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "norm")}
    _expect(net, target, "an MTP head", required | {"eh_proj.weight": (width, 2 * width)}, {})
    return Mtp(net, target)


def open_dflash(folder: Path, target: Decoder) -> DFlash:
    config, net = _open_head(folder, target)
    layers, width = config.indices("target_layer_ids", target.arch.depth), net.arch.width
    config.check(layers, "target_layer_ids", "must name the layers that the head reads")
    required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("hidden_norm", "norm")}
    _expect(net, target, "a DFlash head", required | {"fc.weight": (width, len(layers) * width)}, {})
    return DFlash(net, target, config.size("mask_token_id", least=0, most=target.arch.vocab_size - 1), layers)


def open_draft_model(folder: Path, target: Decoder) -> DraftModel:
    return DraftModel(_open_whole(folder, target), target)


def open_pard(folder: Path, target: Decoder) -> Pard:
    mask_token = Config.read(folder / "config.json").size("pard_token", least=0, most=target.arch.vocab_size - 1)
    return Pard(_open_whole(folder, target), target, mask_token)


def _open_whole(folder: Path, target: Decoder) -> Decoder:
    net = open_model(folder, target.weights.dtype, target.weights.device)
    insist(LINEAR not in net.arch.layer_types, f"{folder}: a draft model with {LINEAR} layers is not supported")
    _same(folder, "vocab_size", net.arch.vocab_size, target.arch.vocab_size)
    return net


def _open_head(folder: Path, target: Decoder, same_width: bool = True) -> tuple[Config, Decoder]:
    config = Config.read(folder / "config.json")
    config.only("speculators_model_type", "eagle", "eagle3")
    config.only("parallel_drafting", False)
    layer = config.section("transformer_layer_config")
    arch = read_decoder(layer if layer.values else config)
    weights = Weights(folder, target.weights.dtype, target.weights.device, _rename)
    _same(folder, "vocab_size", arch.vocab_size, target.arch.vocab_size)
    if same_width or "embed_tokens.weight" not in weights:
        _same(folder, "hidden_size", arch.width, target.arch.width)
    return config, Decoder(arch, weights)


def _rename(name: str) -> str:
    name = name.removeprefix("model.")
    return next((ours + name.removeprefix(theirs) for theirs, ours in ALIASES if name.startswith(theirs)), name)


def _same(folder: Path, name: str, drafter: int, target: int) -> None:
    insist(drafter == target, f"{folder} does not fit the target: its {name} is {drafter}, and the target's {target}")


def _expect(net: Decoder, target: Decoder, what: str, required: Shapes, optional: Shapes) -> None:
    """Heads' configs do not agree on how to announce biases and per-head norms, so their tensors decide."""
    extras = replace(net.arch, biased=PROJECTIONS, head_norms=True).shapes()
    extras = {name: shape for name, shape in extras.items() if name not in net.arch.shapes()}
    extras["embed_tokens.weight"] = (target.arch.vocab_size, net.arch.width)
    net.weights.expect(f"{what} for this target", required, extras | optional)
