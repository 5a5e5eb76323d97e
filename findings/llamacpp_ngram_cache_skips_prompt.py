"""llama.cpp: `ngram-cache` does not read the prompt of a slot's later requests.

Its `begin` does nothing, so `cache_size` still counts the previous request's tokens, and that many of the new one are
taken as read. A request whose drafts are all accepted on a fresh server gets none.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama
from findings.common import main


def accepted(*earlier: str) -> dict[str, int]:
    with llama("llama", "--spec-type ngram-cache") as server:
        for text in earlier:
            dictated(server, text * 8, text * 3)
        return dictated(server, "ABCDEFGHIJ" * 8, "ABCDEFGHIJ" * 3)


def compare() -> tuple[object, object]:
    return accepted(), accepted("0123456789")


if __name__ == "__main__":
    main(compare)
