"""`python -m rigs.floors` measures each precision's noise on more tokens than a run's controls use."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from rigs.kit import DEFAULT_FOLDER, TARGET, Kit, write_config
from specparity.engine.requests import Request
from specparity.harness.baseline.noise import Noise, ScoredOutput, measure_noise
from specparity.harness.baseline.scorer import BaselineScorer
from specparity.harness.clients.calls import Call
from specparity.harness.core.options import Options
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.pool import ServerPool
from specparity.harness.prompts import builtin

TEXTS = (*builtin.SHORT[:4], *builtin.LONG[:4])
NEW_TOKENS = 32
GGUF_PRECISIONS = ("f32", "f16", "bf16", "q8_0", "q4_0")
DTYPES = ("float32", "float16", "bfloat16")


def measure(options: Options) -> Noise:
    stage = ServerPool(load_config(options), baseline_optional=True)
    with closing(stage):
        engine = stage.candidate()
        reference = BaselineScorer(lambda: engine)
        calls = [Call(Request("floor", engine.encode(text), NEW_TOKENS)) for text in TEXTS]
        outputs = [(call, reference.generate(call).tokens) for call in calls]
        takes = [
            ScoredOutput(call.request, tokens, tuple(reference.rows(call, tokens)), None) for call, tokens in outputs
        ]
        return measure_noise(engine, takes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rigs.floors", description=__doc__)
    parser.add_argument("precisions", nargs="*", default=[*GGUF_PRECISIONS, *DTYPES])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    kit = Kit(args.folder, args.threads)
    print("| Engine | Precision | Worst margin | Mean margin | Worst logprob | Positions |\n" + "| --- " * 6 + "|")
    for precision in args.precisions:
        if precision in DTYPES:
            engine, noise = "transformers", measure(Options(engine="transformers", model=TARGET, dtype=precision))
        else:
            config = write_config(kit.folder / "floor.toml", None, kit.llama_server(kit.gguf(TARGET, precision)))
            engine, noise = "llama.cpp", measure(Options(config=config))
        figures = f"{noise.worst:.2g} | {noise.mean:.2g} | {noise.worst_logprob:.2g} | {noise.positions}"
        print(f"| {engine} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
