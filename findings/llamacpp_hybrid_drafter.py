"""llama.cpp: a hybrid draft model ends the server at its first rejected draft, unless the target is a hybrid too.

The draft model has read the whole verify batch by then. `update_slots` goes back to a checkpoint only if the target
needs one, and otherwise asks both models to drop the rejected tokens. A recurrent state cannot, so
`common_context_seq_rm` aborts.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("qwen3_5"), "llama", n_predict=8)


if __name__ == "__main__":
    main(compare)
