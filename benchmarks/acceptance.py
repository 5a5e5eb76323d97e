"""Times `specparity acceptance` for 80 prompts of 256 new tokens, on random weights of Llama 3.1 8B's shape."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from specparity.engine.settings import DEVICES
from specparity.harness.commands.acceptance.counting import ENGINE
from specparity.harness.core.verdicts import Status
from specparity.harness.oracle.architecture import read_decoder
from specparity.harness.oracle.checkpoint import CheckpointConfig, Shapes

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 80, 128, 256
LIMIT_SECONDS = 300
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "8b": dict(zip(SIZES, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128256),
    "tiny": dict(zip(SIZES, (32, 64, 4, 2, 1), strict=True), vocab_size=1280),
}


def random(shapes: Shapes, device: str) -> dict[str, Tensor]:
    """Norms are ones, and matrices keep the size of a state."""
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, device=device) * shape[-1] ** -0.5 if len(shape) == 2 else torch.ones(shape)
        tensors[name] = values.bfloat16().cpu()
    return tensors


def write_config(folder: Path, sizes: dict[str, int]) -> CheckpointConfig:
    folder.mkdir()
    values = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0, **sizes}
    (folder / "config.json").write_text(json.dumps(values))
    return CheckpointConfig.read(folder / "config.json")


def write_target(folder: Path, sizes: dict[str, int], device: str) -> None:
    """A shard for each layer, so that the host holds little at a time."""
    arch = read_decoder(write_config(folder, sizes))
    table = (arch.vocab_size, arch.width)
    shards = [{"model.embed_tokens.weight": table, "model.norm.weight": (arch.width,), "lm_head.weight": table}]
    for _, layer in groupby(arch.shapes().items(), lambda item: item[0].split(".")[1]):
        shards.append({f"model.{name}": shape for name, shape in layer})
    files: dict[str, str] = {}
    for number, shard in enumerate(shards):
        save_file(random(shard, device), folder / f"{number}.safetensors")
        files |= dict.fromkeys(shard, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def write_eagle3(folder: Path, sizes: dict[str, int], device: str) -> None:
    columns = sizes["vocab_size"] // 4
    arch = read_decoder(write_config(folder, sizes | {"num_hidden_layers": 1, "draft_vocab_size": columns}))
    shapes = arch.shapes(attention_reads=2) | {
        "layers.0.hidden_norm.weight": (arch.width,),
        "norm.weight": (arch.width,),
    }
    shapes |= {"fc.weight": (arch.width, 3 * arch.width), "lm_head.weight": (columns, arch.width)}
    save_file(random(shapes, device) | {"d2t": 3 * torch.arange(columns)}, folder / "model.safetensors")


def write_inputs(folder: Path, sizes: dict[str, int], device: str) -> None:
    torch.manual_seed(0)
    write_target(folder / "target", sizes, device)
    write_eagle3(folder / "eagle3", sizes, device)
    prompts = torch.randint(sizes["vocab_size"], (PROMPTS, PROMPT_TOKENS)).tolist()
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts))
    torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.acceptance", description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="tiny is for trying the benchmark on a CPU")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.exit(Status.UNDECIDED, "There is no CUDA device. --device cpu --shape tiny tries the benchmark.\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, SHAPES[args.shape], args.device)
        flags = {"model": folder / "target", "draft": folder / "eagle3", "prompts": folder / "prompts.jsonl"}
        command = [sys.executable, "-m", "specparity.harness.cli", "acceptance", f"--device={args.device}"]
        command += [*(f"--{flag}={path}" for flag, path in flags.items()), f"--report={folder}"]
        start = time.perf_counter()
        subprocess.run([*command, f"--max-new-tokens={NEW_TOKENS}", "--topk=1", "--topk=4"], check=True)
        seconds = time.perf_counter() - start
        result = json.loads((folder / "acceptance.json").read_text())
    by_engine = result["generated_by"].get(ENGINE, 0)
    print(
        f"\n{torch.cuda.get_device_name() if args.device == 'cuda' else 'CPU'}, torch {torch.__version__}, "
        f"shape {args.shape}: {result['output_tokens']} tokens in {seconds:.0f} s of the {LIMIT_SECONDS} allowed; "
        f"the oracle verified {by_engine} of the reference engine's {PROMPTS} outputs"
    )
    return Status.OK if seconds <= LIMIT_SECONDS and by_engine == PROMPTS else Status.FAILED


if __name__ == "__main__":
    raise SystemExit(main())
