"""Opening each kind of drafter: its layouts on disk, and whether it fits the target."""

from dataclasses import replace
from pathlib import Path

import torch

from specparity.engine.errors import insist
from specparity.harness.oracle.architecture import LINEAR, PROJECTIONS, SLIDING, Architecture, Shapes, read_decoder
from specparity.harness.oracle.blocks import BlockDecoder, MappedDFlash
from specparity.harness.oracle.config import CheckpointConfig
from specparity.harness.oracle.decoder import Decoder
from specparity.harness.oracle.drafters import DFlash, Drafter, DraftModel, Eagle, Eagle3, Mtp, Pard
from specparity.harness.oracle.target import open_model
from specparity.harness.oracle.weights import Weights

EAGLE3_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
EAGLE3_LAYERS = "eagle_aux_hidden_state_layer_ids"
ALIASES = (("midlayer.", "layers.0."), ("transformer.", "layers.0."), ("fusion_fc.", "fc."))
SPECULATORS_TYPES = ("eagle", "eagle3", "dflash")
FIXED: dict[str, dict[str, bool]] = {
    "eagle": dict.fromkeys((*EAGLE3_NORMS, "layernorms"), False),
    "eagle3": {
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
    },
    "mtp": {},
    "dflash": {"use_aux_hidden_state": True, "sample_from_anchor": False, "is_neox_style": True, "use_swa": False},
}
"""For each kind of head, the settings that are supported with one value only."""
DFLASH_SETTINGS = ("target_layer_ids", "mask_token_id", "mask_token", "causal", "block_size", "num_target_layers")
MASK_EMBEDDING = "mask_embedding.pt"


def drafter_kind(folder: Path) -> str:
    """Told from the tensors, because heads often name their target's architecture as their own.

    A head in an unsupported layout is refused here, before anything can take it for a damaged one.
    """
    config = CheckpointConfig.read(folder / "config.json")
    config.only("speculators_model_type", *SPECULATORS_TYPES)
    weights = Weights(folder, torch.float32, "cpu", _rename)
    counters = {"layers.0.hidden_norm": "eagle3", "eh_proj": "mtp", "hidden_norm": "dflash", "fc": "eagle"}
    for name, kind in counters.items():
        if f"{name}.weight" in weights:
            _check_layout(config, kind)
            return kind
    return "draft_model" if config.get("pard_token") is None else "pard"


def _check_layout(config: CheckpointConfig, kind: str) -> None:
    config.only("speculators_model_type", *SPECULATORS_TYPES)
    config.only("parallel_drafting", False)
    for section in (config, *map(config.section, ("transformer_layer_config", f"{kind.removesuffix('3')}_config"))):
        for name, value in FIXED[kind].items():
            section.only(name, value)
    if kind != "dflash":
        return
    # Every variant of DFlash adds keys here, and some change its maths without adding a tensor.
    nested, beside = config.section("dflash_config"), config.path.with_name(MASK_EMBEDDING)
    for name, value in nested.values.items():
        nested.check(not value or name in (*DFLASH_SETTINGS, *FIXED[kind]), name, "is not supported")
    insist(not beside.exists(), f"{beside} is not supported: the mask must be a token of the vocabulary")
    for name in ("aux_hidden_state_layer_ids" if _by_speculators(config) else "target_layer_ids", "mask_token_id"):
        stated = _dflash_section(config, name).get(name) not in (None, [])
        insist(stated, f"{config.path}: a DFlash head that does not state {name} is not supported")


def open_eagle(folder: Path, target: Decoder) -> Eagle:
    _, net = _open_head(folder, target, "eagle")
    width = net.arch.width
    required = net.arch.shapes() | {"fc.weight": (width, 2 * width)}
    del required["layers.0.input_layernorm.weight"]
    optional: Shapes = {"fc.bias": (width,), "lm_head.weight": (target.arch.vocab_size, width)}
    _expect(net, target, "an EAGLE head", required, optional)
    return Eagle(net, target)


def open_eagle3(folder: Path, target: Decoder) -> Eagle3:
    config, net = _open_head(folder, target, "eagle3")
    nested = config.section("eagle_config")
    insist(net.arch.depth == 1, f"{folder}: EAGLE-3 heads with num_hidden_layers={net.arch.depth} are not supported")
    norms = {name: config.flag(name) or nested.flag(name) for name in EAGLE3_NORMS}
    head = Eagle3(net, target, _eagle3_layers(config, target.arch), **norms)
    width, joined = net.arch.width, len(head.layers) * target.arch.width
    required = net.arch.shapes(attention_reads=2) | {"fc.weight": (width, joined)}
    required |= {"layers.0.hidden_norm.weight": (width,), "norm.weight": (width,)}
    if head.norm_before_fc:
        required["input_norm.weight"] = (joined,)
    if head.fc_norm:
        required |= {f"fc_norm.{index}.weight": (target.arch.width,) for index in range(len(head.layers))}
    _expect_with_vocabulary(head, config, "an EAGLE-3 head", required)
    return head


def default_eagle3_layers(target: Architecture) -> tuple[int, ...]:
    return 2, target.depth // 2, target.depth - 3


def _eagle3_layers(config: CheckpointConfig, target: Architecture) -> tuple[int, ...]:
    """The layers whose inputs it reads. Under `eagle_config` the ids name outputs, so they are one less."""
    name = EAGLE3_LAYERS
    inputs = config.indices(name, target.depth + 1)
    outputs = tuple(index + 1 for index in config.section("eagle_config").indices(name, target.depth))
    config.check(not inputs or not outputs or inputs == outputs, name, "names other layers than eagle_config does")
    config.check(inputs or outputs or target.depth >= 3, name, f"is needed for a target of {target.depth} layers")
    return inputs or outputs or default_eagle3_layers(target)


def open_mtp(folder: Path, target: Decoder) -> Mtp:
    _, net = _open_head(folder, target, "mtp")
    width = net.arch.width
    required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "norm")}
    _expect(net, target, "an MTP head", required | {"eh_proj.weight": (width, 2 * width)}, {})
    return Mtp(net, target)


def open_dflash(folder: Path, target: Decoder) -> DFlash:
    config, plain = _open_head(folder, target, "dflash")
    net = BlockDecoder(plain.arch, plain.weights, causal=_dflash_causal(config, plain.arch))
    if _by_speculators(config):
        layers = tuple(index - 1 for index in config.indices("aux_hidden_state_layer_ids", target.arch.depth + 1))
    else:
        layers = _dflash_section(config, "target_layer_ids").indices("target_layer_ids", target.arch.depth)
    mask = _dflash_section(config, "mask_token_id").size("mask_token_id", least=0, most=target.arch.vocab_size - 1)
    head, width = MappedDFlash(net, target, mask, layers), net.arch.width
    required = net.arch.shapes() | {f"{name}.weight": (width,) for name in ("hidden_norm", "norm")}
    _expect_with_vocabulary(head, config, "a DFlash head", required | {"fc.weight": (width, len(layers) * width)})
    return head


def _by_speculators(config: CheckpointConfig) -> bool:
    return config.get("speculators_model_type") is not None


def _dflash_section(config: CheckpointConfig, name: str) -> CheckpointConfig:
    """The part of the config that states `name`, or else its top level."""
    sections = map(config.section, ("dflash_config", "transformer_layer_config"))
    return next((section for section in sections if section.get(name) is not None), config)


def _dflash_causal(config: CheckpointConfig, arch: Architecture) -> tuple[bool, ...]:
    """Sliding layers are causal within the block and full ones are not, unless a setting decides for all."""
    for name in ("is_causal", "causal"):
        if (section := _dflash_section(config, name)).get(name) is not None:
            return (section.flag(name),) * arch.depth
    return tuple(kind == SLIDING and not config.flag("sliding_window_non_causal") for kind in arch.layer_types)


def open_draft_model(folder: Path, target: Decoder) -> DraftModel:
    return DraftModel(_open_whole(folder, target), target)


def open_pard(folder: Path, target: Decoder) -> Pard:
    mask_token = CheckpointConfig.read(folder / "config.json").size(
        "pard_token", least=0, most=target.arch.vocab_size - 1
    )
    return Pard(_open_whole(folder, target), target, mask_token)


def _open_whole(folder: Path, target: Decoder) -> Decoder:
    net = open_model(folder, target.weights.dtype, target.weights.device)
    insist(LINEAR not in net.arch.layer_types, f"{folder}: a draft model with {LINEAR} layers is not supported")
    _same(folder, "vocab_size", net.arch.vocab_size, target.arch.vocab_size)
    return net


def _open_head(folder: Path, target: Decoder, kind: str) -> tuple[CheckpointConfig, Decoder]:
    config = CheckpointConfig.read(folder / "config.json")
    _check_layout(config, kind)
    layer = config.section("transformer_layer_config")
    arch = read_decoder(layer if layer.values else config)
    weights = Weights(folder, target.weights.dtype, target.weights.device, _rename)
    _same(folder, "vocab_size", arch.vocab_size, target.arch.vocab_size)
    if kind != "eagle3" or "embed_tokens.weight" not in weights:
        _same(folder, "hidden_size", arch.width, target.arch.width)
    return config, Decoder(arch, weights)


def _rename(name: str) -> str:
    name = name.removeprefix("model.")
    return next((ours + name.removeprefix(theirs) for theirs, ours in ALIASES if name.startswith(theirs)), name)


def _same(folder: Path, name: str, drafter: int, target: int) -> None:
    insist(drafter == target, f"{folder} does not fit the target: its {name} is {drafter}, and the target's {target}")


def _expect_with_vocabulary(head: Drafter, config: CheckpointConfig, what: str, required: Shapes) -> None:
    """For heads that may draft from a part of the target's vocabulary."""
    target, width = head.target.arch, head.net.arch.width
    columns = config.size("draft_vocab_size", target.vocab_size, most=target.vocab_size)
    optional: Shapes = {"lm_head.weight": (columns, width), "d2t": (columns,), "t2d": (target.vocab_size,)}
    if columns < target.vocab_size:
        required["d2t"] = (columns,)
    if (columns, width) != (target.vocab_size, target.width):
        required["lm_head.weight"] = (columns, width)
    _expect(head.net, head.target, what, required, optional)
    tokens = head.tokens(columns)
    ascending = tokens[0] >= 0 and tokens[-1] < target.vocab_size and (tokens.diff() > 0).all()
    insist(ascending, f"{config.path.parent}: d2t must hold offsets that give ascending ids in the target's vocabulary")


def _expect(net: Decoder, target: Decoder, what: str, required: Shapes, optional: Shapes) -> None:
    """Heads' configs do not agree on how to announce biases and per-head norms, so their tensors decide."""
    extras = replace(net.arch, biased=PROJECTIONS, head_norms=True).shapes()
    extras = {name: shape for name, shape in extras.items() if name not in net.arch.shapes()}
    extras["embed_tokens.weight"] = (target.arch.vocab_size, net.arch.width)
    net.weights.expect(f"{what} for this target", required, extras | optional)
