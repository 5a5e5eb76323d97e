"""llama.cpp: on a hybrid model, a rejected draft resets Mirostat 1's state.

When a draft is rejected on a hybrid model, the server goes back to a checkpoint and to a clone of the sampler.
`llama_sampler_mirostat_clone` copies `mu` and the random generator onto the original, not onto the clone, so both start
anew. With the same seed, Mirostat 2 and plain sampling give the tokens that they give without speculation.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama"), "qwen3_5", temperature=1.5, seed=1, mirostat=1)


if __name__ == "__main__":
    main(compare)
