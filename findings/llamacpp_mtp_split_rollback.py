"""llama.cpp: with MTP, requests that run together get wrong tokens.

A rejected draft is undone from snapshots of the recurrent state, which `llm_build_delta_net_base` takes within one
micro-batch. If a slot's verify tokens are split over two, as when slots have drafts of unequal length, a snapshot from
before the split is not there and a wrong one is used. One slot with `-ub 2` shows it too.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import MTP, PROMPTS, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(MTP, "qwen3_5", "-np 4", prompt=PROMPTS, n_predict=40)


if __name__ == "__main__":
    main(compare)
