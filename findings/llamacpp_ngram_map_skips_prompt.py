"""llama.cpp: `ngram-map-k` does not search the start of the prompt of a slot's later requests.

`common_ngram_map_begin` takes a longer prompt for a continuation of the previous request, and keeps `key_map_last_idx`.
Tokens before that index are neither searched nor hashed, though they are new. So a request whose drafts are accepted on
a fresh server gets none.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama, ngram
from findings.common import main


def accepted(*earlier: str) -> dict[str, int]:
    with llama("llama", ngram("map-k")) as server:
        for text in earlier:
            dictated(server, text * 4, text)
        return dictated(server, "-ABCDEFGHIJKLMNOPQRST" + "-" * 60, "ABCDEFGHIJKLMNOPQRST")


def compare() -> tuple[object, object]:
    return accepted(), accepted("0123456789")


if __name__ == "__main__":
    main(compare)
