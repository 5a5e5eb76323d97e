"""The whole engine with graphs, at a 1B Llama's shape, against transformers' `generate`. Times are for one step."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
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
        engine = Engine(settings, Checkpoint(Path(folder)), None)
    for batch in (1, 32):
        prompts = torch.randint(3, config.vocab_size, (batch, PROMPT), device="cuda")
        times = step_time(partial(ours, engine, prompts)), step_time(partial(theirs, model, prompts))
        yield Row(f"Whole engine, batch {batch}", times[0], "transformers", times[1], limit)
