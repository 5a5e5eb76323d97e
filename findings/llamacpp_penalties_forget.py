"""llama.cpp: on a hybrid model, a rejected draft makes the penalties forget every earlier token.

When a draft is rejected on a hybrid model, the server goes back to a checkpoint and to a clone of the sampler.
`llama_sampler_penalties_clone` copies the list of recent tokens but not `token_count`, which is what the penalties
read. So greedy tokens change.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama"), "qwen3_5", prompt=list(range(100, 160)), presence_penalty=10)


if __name__ == "__main__":
    main(compare)
