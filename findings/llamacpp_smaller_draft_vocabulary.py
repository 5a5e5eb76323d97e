"""llama.cpp: a token that the draft model's vocabulary lacks ends the server.

`common_speculative_are_compatible` admits a draft model with up to 128 tokens fewer than the target. Yet every batch
goes to it unchanged, and it refuses one that holds such a token. `update_slots` does not handle that failure, and
aborts.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama"), "llama-bytes", prompt="café", n_predict=8)


if __name__ == "__main__":
    main(compare)
