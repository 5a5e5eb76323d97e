"""The whole engine with graphs, at a 1B Llama's shape, against transformers and vLLM. Times are for one step."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.timing import Row, read_time
from specparity.engine.engine import Engine
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.requests import Request
from specparity.engine.settings import Settings

SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
PROMPT, FEW, MANY = 128, 8, 72
PAIRS = 7


def step_time(generate: Callable[[int], object]) -> float:
    """The difference between a long and a short run, which leaves out the prefill. The first pair warms up."""

    def seconds(tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(tokens)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    differences = [seconds(MANY) - seconds(FEW) for _ in range(1 + PAIRS)]
    return median(differences[1:]) * 1e6 / (MANY - FEW)


def ours(engine: Engine, prompts: torch.Tensor, tokens: int) -> None:
    for number, prompt in enumerate(prompts.tolist()):
        engine.submit(Request(str(number), tuple(prompt), tokens, ignore_eos=True))
    while engine.busy:
        engine.step()
    for number in range(len(prompts)):
        engine.output(str(number))


def theirs(model: Any, prompts: torch.Tensor, tokens: int) -> None:
    mask = torch.ones_like(prompts)
    model.generate(
        prompts, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, pad_token_id=0
    )


def vllm(folder: str) -> Callable[[torch.Tensor, int], object]:
    """In this process and with its defaults: compiled, with graphs and async scheduling."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    from vllm import LLM, SamplingParams

    memory = {"gpu_memory_utilization": 0.2, "kv_cache_memory_bytes": 1 << 30}
    sizes = {"max_num_seqs": 32, "max_model_len": 2 * PROMPT, "max_num_batched_tokens": 32 * PROMPT}
    engine = LLM(folder, skip_tokenizer_init=True, enable_prefix_caching=False, **memory, **sizes)

    def generate(prompts: torch.Tensor, tokens: int) -> object:
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": one} for one in prompts.tolist()], sampling, use_tqdm=False)

    return generate


def rows() -> Iterator[Row]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        config = AutoConfig.for_model("llama", **SHAPE)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    limit = read_time(torch.cat([weight.detach().flatten() for weight in model.parameters()])[None])
    settings = Settings(
        drafter=None,
        page_size=16,
        graphs=True,
        graph_sizes=(1, 32),
        overlap=True,
        prefix_cache=False,
        strict=False,
        max_num_seqs=32,
        max_model_len=PROMPT + MANY,
        max_num_batched_tokens=32 * PROMPT,
        device="cuda",
        dtype="bfloat16",
        backend="triton",
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        checkpoint = Checkpoint(Path(folder))
        engine, serial = (Engine(replace(settings, overlap=on), checkpoint, None) for on in (True, False))
        peers: dict[str, Callable[[torch.Tensor, int], object]] = {
            "Ours without overlap": partial(ours, serial),
            "transformers": partial(theirs, model),
        }
        if find_spec("vllm"):
            peers["vLLM"] = vllm(folder)
    for batch in (1, 32):
        prompts = torch.randint(3, config.vocab_size, (batch, PROMPT), device="cuda")
        own = step_time(partial(ours, engine, prompts))
        for name, generate in peers.items():
            yield Row(f"Whole engine, batch {batch}", own, name, step_time(partial(generate, prompts)), limit)
