"""llama.cpp: on a hybrid model, a rejected draft restarts adaptive-p's random numbers.

When a draft is rejected on a hybrid model, the server goes back to a checkpoint and to a clone of the sampler.
`llama_sampler_adaptive_p_clone` does not copy the random generator, so with a seed the same numbers are drawn again
after every rejection. Plain sampling with that seed gives the tokens that it gives without speculation.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    sampling = {"temperature": 1.5, "seed": 1, "samplers": ["temperature", "adaptive_p"], "adaptive_target": 0.3}
    return without_and_with(drafter("llama"), "qwen3_5", "", **sampling)


if __name__ == "__main__":
    main(compare)
