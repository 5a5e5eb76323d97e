"""`python -m rigs.gguf_tiny DIR` writes the tiny models as GGUF files in float32, for llama.cpp.

They are `llama.gguf`, `qwen3_5.gguf` with its MTP head, `gemma4.gguf`, and `llama-bytes.gguf`, whose vocabulary goes on
with the 128 bytes that are not ASCII. All share their first 256 tokens, so each can draft for the others.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from safetensors.torch import load_file

from rigs.gguf_files import Weights, add_shape, finish, interleaved, read_json
from specparity.harness.commands.models import write_ready

Config = dict[str, Any]
Tensors = dict[str, Weights]
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def write(folder: Path, path: Path, with_bytes: bool = False) -> None:
    config = read_json(folder / "config.json")
    architecture, adapt = _FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    add_shape(writer, config)
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    _add_vocabulary(writer, folder, with_bytes)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"] + 1)
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    for source, weights in adapt(writer, config, tensors).items():
        name = names.get_name(source, try_suffixes=(".weight", ".bias")) or source
        if with_bytes and name in ("token_embd.weight", "output.weight"):
            weights = np.pad(weights, ((0, 128), (0, 0)))
        writer.add_tensor(name, weights)
    finish(writer)


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, with_bytes: bool) -> None:
    """The same tokens as a byte-level BPE, which writes a byte that does not print as a character from 256 up."""
    hidden = [*range(33), *range(127, 161), 173]
    pieces = [piece.encode() for piece, _ in read_json(folder / "tokenizer.json")["model"]["vocab"]]
    pieces += [bytes([byte]) for byte in range(128, 256) if with_bytes]
    tokens = ["".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in piece) for piece in pieces]
    halves = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if n < 3 else gguf.TokenType.NORMAL for n in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in halves if set(pair) <= set(tokens)])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(folder / "tokenizer_config.json")["chat_template"])


def _llama(writer: gguf.GGUFWriter, config: Config, tensors: Tensors) -> Tensors:
    writer.add_rope_freq_base(config["rope_theta"])
    for name, weights in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = interleaved(weights, len(weights) // config["head_dim"])
    return tensors


def _gemma4(writer: gguf.GGUFWriter, config: Config, tensors: Tensors) -> Tensors:
    full, sliding = (config["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
    writer.add_rope_freq_base(full["rope_theta"])
    writer.add_rope_freq_base_swa(sliding["rope_theta"])
    writer.add_key_length_swa(config["head_dim"])
    writer.add_value_length_swa(config["head_dim"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    writer.add_embedding_length_per_layer_input(0)
    divisors = np.ones(config["head_dim"] // 2, np.float32)
    divisors[int(len(divisors) * full["partial_rotary_factor"]) :] = 1e30  # these channels do not rotate
    named = {name.replace("layer_scalar", "layer_scalar.weight"): weights for name, weights in tensors.items()}
    return named | {"rope_freqs.weight": divisors}


def _qwen3_5(writer: gguf.GGUFWriter, config: Config, tensors: Tensors) -> Tensors:
    rope, last = config["rope_parameters"], config["num_hidden_layers"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_nextn_predict_layers(config["mtp_num_hidden_layers"])
    renamed = {f"mtp.{theirs}.weight": f"blk.{last}.nextn.{ours}.weight" for theirs, ours in _MTP.items()}
    adapted = {}
    for name, weights in tensors.items():
        if ".linear_attn." in name:
            weights = _delta_weights(name, weights, config)
        elif "norm" in name:
            weights = weights + 1
        name = renamed.get(name, name).replace("mtp.layers.0", f"model.layers.{last}")
        adapted[name.replace("dt_bias", "dt_proj.bias")] = weights
    return adapted


def _delta_weights(name: str, weights: Weights, config: Config) -> Weights:
    """transformers keeps the value heads of one key head together, and llama.cpp deals them out in turn."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if "norm" in name:
        return weights
    weights = -np.exp(weights) if "A_log" in name else weights.squeeze()
    axis = int("out_proj" in name)
    start = 2 * keys * config["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    order = np.arange(weights.shape[axis])
    order[start:] = order[start:].reshape(keys, values // keys, -1).swapaxes(0, 1).flatten()
    return weights.take(order, axis)


_FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, _llama),
    "gemma4_text": (gguf.MODEL_ARCH.GEMMA4, _gemma4),
    "qwen3_5_text": (gguf.MODEL_ARCH.QWEN35, _qwen3_5),
}


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        write_ready(scratch / "llama")
        write(scratch / "llama/dense", out / "llama.gguf")
        write(scratch / "llama/dense", out / "llama-bytes.gguf", with_bytes=True)
        for family in ("qwen3_5", "gemma4"):
            write_ready(scratch / family, family)
            write(scratch / family / "target", out / f"{family}.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
