"""What vLLM's scripts share: a small server on a GPU or a CPU, and greedy requests."""

import json
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import Thread
from typing import Any

from findings.common import Server, serve

GPU = shutil.which("nvidia-smi") is not None
_SMALL = "--enforce-eager --max-num-seqs 8 --max-num-batched-tokens 1024 --max-model-len 512 --block-size 32"
_DEVICE = "--dtype float16 --gpu-memory-utilization 0.03 --attention-backend TRITON_ATTN" if GPU else ""
GREEDY = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
EAGLE = {"method": "eagle", "model": "vllm/eagle", "num_speculative_tokens": 3}
OWN_DRAFTER = {"method": "draft_model", "model": "dense", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def vllm(model_and_flags: str, speculation: dict[str, Any] | None = None) -> AbstractContextManager[Server]:
    model, _, flags = model_and_flags.partition(" ")
    if speculation:
        flags += f" --speculative-config {shlex.quote(json.dumps(speculation))}"
        flags += " --per-request-spec-decode-metrics detailed"
    return serve(f"vllm serve {model} {_SMALL} --kv-cache-memory-bytes 200000000 {_DEVICE} {flags}")


def complete(server: Server, prompt: object, **fields: Any) -> Any:
    return server.post("/v1/completions", prompt=prompt, **GREEDY | fields)


def tokens(server: Server, prompt: object, **fields: Any) -> list[int]:
    return list(complete(server, prompt, **fields)["choices"][0]["token_ids"])


def steps(reply: Any, field: str = "per_step_accepted") -> list[int]:
    return list(reply["metrics"]["speculative_decoding"][field])


def metric(server: Server, name: str) -> float:
    lines = server.text("/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


@contextmanager
def busy(server: Server) -> Iterator[None]:
    """Another request decodes meanwhile. It is left running."""

    def decode() -> None:
        with suppress(OSError):
            complete(server, [5, 6, 7], max_tokens=500)

    before = metric(server, "generation_tokens_total")
    thread = Thread(target=decode, daemon=True)
    thread.start()
    while thread.is_alive() and metric(server, "generation_tokens_total") < before + 2:
        time.sleep(0.01)
    yield
