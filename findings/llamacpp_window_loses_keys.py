"""llama.cpp: with a sliding window, rejected drafts can cost a request keys that it still needs.

`llama_kv_cache::find_slot` reuses a cell once it is outside the window of its sequence's last position, and drafts
count as positions. So a later micro-batch of the same step may overwrite keys that are inside the window again when the
drafts are rejected. Greedy tokens change. They do not if the step fits one micro-batch, or if the target drafts for
itself.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import PROMPTS, drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama", 16), "gemma4", "-np 4 -kvu -ub 16", prompt=PROMPTS, n_predict=40)


if __name__ == "__main__":
    main(compare)
