"""llama.cpp: the server ends when the drafts of all slots do not fit `--batch-size`.

The batch has room for `n_batch` tokens. `get_n_draft_max` bounds a draft by the context and by `n_predict`, never by
that room, so `common_batch_add` fails its assertion. Here four slots add 17 tokens each to a batch of 64.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import PROMPTS, drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with(drafter("llama", 16), "llama", "-np 4 -b 64", prompt=PROMPTS, n_predict=20)


if __name__ == "__main__":
    main(compare)
