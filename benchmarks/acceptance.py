"""Times `specparity acceptance` for 80 prompts of 256 new tokens, on random weights of a real model's shape."""

import argparse
import json
import resource
import tempfile
import time
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from specparity.engine.settings import DEVICES
from specparity.harness import cli
from specparity.harness.commands.acceptance.counting import BATCHED, ENGINE
from specparity.harness.core.verdicts import Status
from specparity.harness.oracle.architecture import read_decoder
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes
from specparity.harness.oracle.transformers_target import library

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 80, 128, 256
LIMIT_SECONDS = 300
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "8b": dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128256),
    "tiny": dict(zip(SIZES, (32, 64, 4, 2, 1), strict=True), vocab_size=1280),
    "9b-hybrid": dict(zip(SIZES, (4096, 12288, 32, 16, 4), strict=True), vocab_size=248320, head_dim=256),
    "tiny-hybrid": dict(
        zip(SIZES, (32, 64, 4, 2, 1), strict=True),
        vocab_size=1280,
        head_dim=256,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    ),
}
"""Llama 3.1 8B with an EAGLE-3 head, and Qwen3.5 9B with its MTP head. The tiny ones try the benchmark on a CPU."""


def random(shapes: Shapes, device: str) -> dict[str, Tensor]:
    """Norms are ones, and matrices keep the size of a state."""
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, device=device) * shape[-1] ** -0.5 if len(shape) > 1 else torch.ones(shape)
        tensors[name] = values.bfloat16().cpu()
    return tensors


def write_config(folder: Path, sizes: dict[str, int]) -> CheckpointConfig:
    folder.mkdir()
    values = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0, **sizes}
    (folder / "config.json").write_text(json.dumps(values))
    return CheckpointConfig.read(folder / "config.json")


def write_target(folder: Path, sizes: dict[str, int], device: str) -> None:
    arch = read_decoder(write_config(folder, sizes))
    table = (arch.vocab_size, arch.width)
    shards = [{"model.embed_tokens.weight": table, "model.norm.weight": (arch.width,), "lm_head.weight": table}]
    for _, layer in groupby(arch.shapes().items(), lambda item: item[0].split(".")[1]):
        shards.append({f"model.{name}": shape for name, shape in layer})
    write_shards(folder, shards, device)


def write_shards(folder: Path, shards: list[Shapes], device: str) -> None:
    """A file for each layer, so that the host holds little at a time."""
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        save_file(random(shard, device), folder / f"{number}.safetensors")
        files |= dict.fromkeys(shard, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_eagle3(folder: Path, sizes: dict[str, int], device: str) -> None:
    columns = sizes["vocab_size"] // 4
    arch = read_decoder(write_config(folder, sizes | {"num_hidden_layers": 1, "draft_vocab_size": columns}))
    shapes = arch.shapes(attention_reads=2) | {
        "layers.0.hidden_norm.weight": (arch.width,),
        "norm.weight": (arch.width,),
    }
    shapes |= {"fc.weight": (arch.width, 3 * arch.width), "lm_head.weight": (columns, arch.width)}
    save_file(random(shapes, device) | {"d2t": 3 * torch.arange(columns)}, folder / "model.safetensors")


def write_hybrid(folder: Path, sizes: dict[str, int], device: str) -> None:
    """transformers drops the MTP head, so its layer is written in the shapes of the target's last."""
    transformers = library("a hybrid shape")
    config = transformers.Qwen3_5TextConfig(**sizes, mtp_num_hidden_layers=1, architectures=["Qwen3_5ForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    shapes |= {f"mtp.layers.0.{name}": tuple(one.shape) for name, one in model.model.layers[-1].state_dict().items()}
    width = config.hidden_size
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = (width, 2 * width)
    write_shards(
        folder, [dict(part) for _, part in groupby(shapes.items(), lambda item: item[0].split(".")[:3])], device
    )


def write_inputs(folder: Path, shape: str, device: str) -> list[str]:
    """Returns the flags that name the drafter and its trees."""
    torch.manual_seed(0)
    sizes, flags = SHAPES[shape], ["--topk=1", "--topk=4"]
    if shape.endswith("hybrid"):
        write_hybrid(folder / "target", sizes, device)
    else:
        write_target(folder / "target", sizes, device)
        write_eagle3(folder / "eagle3", sizes, device)
        flags.append(f"--draft={folder / 'eagle3'}")
    prompts = torch.randint(sizes["vocab_size"], (PROMPTS, PROMPT_TOKENS)).tolist()
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts))
    torch.cuda.empty_cache()
    return flags


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.exit(Status.UNDECIDED, "There is no CUDA device. --device cpu --shape tiny tries the benchmark.\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = write_inputs(folder, args.shape, args.device)
        flags += [f"--model={folder / 'target'}", f"--prompts={folder / 'prompts.jsonl'}", f"--report={folder}"]
        start = time.perf_counter()
        if status := cli.main(["acceptance", f"--device={args.device}", f"--max-new-tokens={NEW_TOKENS}", *flags]):
            return status
        seconds = time.perf_counter() - start
        result = json.loads((folder / "acceptance.json").read_text())
    by_oracle = PROMPTS - sum(result["generated_by"].get(origin, 0) for origin in (ENGINE, BATCHED))
    on_gpu = args.device == "cuda"
    print(
        f"\n{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, "
        f"shape {args.shape}: {result['output_tokens']} tokens in {seconds:.0f} s of the {LIMIT_SECONDS} allowed; "
        f"the oracle generated {by_oracle} of the {PROMPTS} outputs token by token\n"
        f"peak memory: {torch.cuda.max_memory_allocated() / 1e9 if on_gpu else 0:.1f} GB on the GPU, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB on the host with the mapped weights"
    )
    return Status.OK if seconds <= LIMIT_SECONDS and not by_oracle else Status.FAILED


if __name__ == "__main__":
    raise SystemExit(main())
