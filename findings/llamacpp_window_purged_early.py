"""llama.cpp: with a sliding window and a unified cache, a batch of several micro-batches can lose keys that it needs.

`llama_kv_cache::prepare` places all micro-batches on trial, and then restores the cells that they took. But when
`apply_ubatch` takes a cell, it also purges all earlier positions of that cell's sequence, and those are not restored.
So the first micro-batch runs without the cached keys of its window, and greedy tokens change. It needs no speculation.

Here a second slot fills the window's cache, and then the first goes on from its 30 cached tokens. The control has the
same micro-batches, each in a batch of its own.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import complete, llama, tokens
from findings.common import main

PROMPT = [10 + 3 * n % 97 for n in range(310)]
OTHER = [10 + 7 * n % 97 for n in range(220)]


def after_a_hit(batch: int) -> object:
    with llama("gemma4", f"-np 2 -kvu --cache-ram 0 -ub 32 -b {batch}") as server:
        complete(server, PROMPT[:30], n_predict=1, id_slot=0)
        complete(server, OTHER, n_predict=1, id_slot=1)
        return tokens(server, PROMPT, cache_prompt=True, id_slot=0)


def compare() -> tuple[object, object]:
    return after_a_hit(32), after_a_hit(1024)


if __name__ == "__main__":
    main(compare)
