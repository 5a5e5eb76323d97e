"""On a CPU in float16, Qwen3.5 gives wrong tokens under speculation.

`causal_conv1d_update_cpu` takes `num_accepted_tokens` among its `**kwargs` and drops it. So the convolution's state
keeps the drafts that were rejected.

Models: `specparity models DIR --family qwen3_5`. It needs vLLM's CPU build.
"""

from findings._vllm import MTP, tokens, vllm
from findings.common import main


def run(speculation: dict[str, object] | None) -> list[int]:
    with vllm("target --dtype float16", speculation) as server:
        return tokens(server, list(range(10, 18)))


def compare() -> tuple[object, object]:
    return run(None), run(MTP)


if __name__ == "__main__":
    main(compare)
