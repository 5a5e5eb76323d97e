"""On a hybrid model with speculation, a streaming-input session goes on from a wrong recurrent state.

A verify step leaves one state for each draft, and the accepted count says which one holds. The next chunk of input adds
the request to the runner anew, and `MambaHybridModelState.add_request` resets that count to 1. So the model forgets the
drafts that its last step accepted. The control is the same tokens as one prompt. It imports vLLM.

Models: `specparity models DIR --family qwen3_5`. It needs a GPU.
"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams  # type: ignore[import-not-found]
from vllm.engine.protocol import StreamingInput  # type: ignore[import-not-found]
from vllm.sampling_params import RequestOutputKind  # type: ignore[import-not-found]

from findings._vllm import GPU, MTP
from findings.common import main

FIRST, SECOND = list(range(10, 18)), [40, 41, 42]
SMALL = {"max_num_seqs": 8, "max_model_len": 512, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 200_000_000}
DEVICE = {"attention_backend": "TRITON_ATTN", "gdn_prefill_backend": "triton"} if GPU else {}
MODE = {"dtype": "float16", "enforce_eager": True, "async_scheduling": False}
MODE |= {"gpu_memory_utilization": 0.03 if GPU else 0.25}


async def chunks() -> AsyncGenerator[Any]:
    for chunk in (FIRST, SECOND):
        yield StreamingInput({"prompt_token_ids": list(chunk)})  # The engine appends to it.


async def generate(engine: Any, prompt: object, count: int) -> list[int]:
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    return [token async for output in engine.generate(prompt, greedy, "id") for token in output.outputs[0].token_ids]


async def second_answers() -> tuple[object, object]:
    arguments = AsyncEngineArgs("target", speculative_config=dict(MTP), **SMALL | DEVICE | MODE)
    engine = AsyncLLMEngine.from_engine_args(arguments)
    expected, actual = {}, {}
    try:
        for count in range(1, 9):
            session = await generate(engine, chunks(), count)
            actual[count] = session[count:]
            # A session drops the last token of each answer.
            expected[count] = await generate(engine, {"prompt_token_ids": FIRST + session[: count - 1] + SECOND}, count)
    finally:
        engine.shutdown()
    return expected, actual


def compare() -> tuple[object, object]:
    return asyncio.run(second_answers())


if __name__ == "__main__":
    main(compare)
