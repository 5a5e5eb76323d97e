"""GGUF files from a Llama checkpoint with a byte-level BPE vocabulary, such as SmolLM2."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]
Edit = Callable[[str, Weights], Weights]
"""Changes a tensor, which it knows by its GGUF name."""

_TYPES = {
    "f32": (gguf.LlamaFileType.ALL_F32, gguf.GGMLQuantizationType.F32),
    "f16": (gguf.LlamaFileType.MOSTLY_F16, gguf.GGMLQuantizationType.F16),
    "q4_0": (gguf.LlamaFileType.MOSTLY_Q4_0, gguf.GGMLQuantizationType.Q4_0),
    "bf16": (gguf.LlamaFileType.MOSTLY_BF16, gguf.GGMLQuantizationType.BF16),
    "q8_0": (gguf.LlamaFileType.MOSTLY_Q8_0, gguf.GGMLQuantizationType.Q8_0),
}


def write_model(folder: Path, path: Path, precision: str, edit: Edit | None = None) -> None:
    config = read_json(folder / "config.json")
    file_type, matrix_type = _TYPES[precision]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(file_type)
    add_shape(writer, config)
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_vocabulary(writer, folder, config)
    for name, weights in _tensors(folder, config):
        weights = weights if edit is None else edit(name, weights)
        kind = matrix_type if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    finish(writer)


def write_lora(folder: Path, path: Path, seed: int, rank: int = 8, size: float = 0.06) -> None:
    """A random adapter on each layer's value and down projections, strong enough to change most outputs."""
    config = read_json(folder / "config.json")
    width, inner = config["hidden_size"], config["intermediate_size"]
    values = width // config["num_attention_heads"] * config["num_key_value_heads"]
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", float(rank))
    for layer in range(config["num_hidden_layers"]):
        for name, rows, columns in (("attn_v", values, width), ("ffn_down", width, inner)):
            for part, shape in (("a", (rank, columns)), ("b", (rows, rank))):
                weights = random.normal(0, size, shape).astype(np.float32)
                writer.add_tensor(f"blk.{layer}.{name}.weight.lora_{part}", weights)
    finish(writer)


def _tensors(folder: Path, config: dict[str, Any]) -> Iterator[tuple[str, Weights]]:
    from safetensors.torch import load_file

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj.weight": config["num_attention_heads"], "k_proj.weight": config["num_key_value_heads"]}
    for source, tensor in load_file(folder / "model.safetensors").items():
        weights = tensor.float().numpy()
        if count := heads.get(source.split("self_attn.")[-1]):
            weights = interleaved(weights, count)
        yield str(names.get_name(source, try_suffixes=(".weight",))), weights


def interleaved(weights: Weights, heads: int) -> Weights:
    """llama.cpp rotates neighbouring channels, and transformers the two halves of a head."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0))
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(ids))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := read_json(folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
