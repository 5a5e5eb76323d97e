"""llama.cpp: on a hybrid model, each rejection is counted as an accepted draft.

After a rejection, `update_slots` restores a checkpoint and verifies the target's own token as if it were a draft. That
token is added to `draft_n_accepted`. Here the drafter is an unrelated model and the grammar leaves it no chance, yet
all its drafts count as accepted. The control is a target that needs no checkpoints.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import PROMPT, dictated, drafter, llama
from findings.common import main


def reported(target: str) -> int:
    with llama(target, drafter("llama", 1)) as server:
        return dictated(server, PROMPT, "0123456789" * 2)["draft_n_accepted"]


def compare() -> tuple[object, object]:
    return reported("gemma4"), reported("qwen3_5")


if __name__ == "__main__":
    main(compare)
