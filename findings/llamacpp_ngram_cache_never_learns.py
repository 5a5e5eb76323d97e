"""llama.cpp: `ngram-cache` learns nothing from tokens that are generated one at a time.

Its `draft_one` passes only the new tokens to `common_ngram_cache_update`, without those before them, and one token
holds no n-gram. So an answer that repeats itself eight times gets no draft. The control has the first half of that
answer in its prompt.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama
from findings.common import main


def drafts(in_prompt: int) -> bool:
    with llama("llama", "--spec-type ngram-cache") as server:
        return dictated(server, "ABC" + "0123456789" * in_prompt, "0123456789" * (8 - in_prompt))["draft_n"] > 0


def compare() -> tuple[object, object]:
    return drafts(4), drafts(0)


if __name__ == "__main__":
    main(compare)
