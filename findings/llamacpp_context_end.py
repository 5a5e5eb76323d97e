"""llama.cpp: speculation drops accepted tokens at the end of the context.

`update_slots` adds a whole accepted run to the slot's prompt before it hands the tokens to `process_token` one by one.
If that run reaches the end of the context, the check for a full context already stops at its first token, and the
others are lost.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama", 8), "llama", "-c 256", prompt=list(range(10, 240)), n_predict=100)


if __name__ == "__main__":
    main(compare)
