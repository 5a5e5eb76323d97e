"""llama.cpp: `ngram-map-k` and `ngram-map-k4v` do not search the start of a slot's later requests.

`common_ngram_map_begin` takes every prompt for a continuation of the previous one, and keeps `key_map_last_idx` at that
one's end or beyond. Tokens before that index are neither searched nor hashed, though they are new. So a request whose
drafts are accepted on a fresh server gets none, after a shorter prompt or a longer one.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama, ngram
from findings.common import main

DIGITS = "0123456789"
SIZES = "--spec-ngram-map-k-size-n 2 --spec-ngram-map-k-size-m 4"
"""Build 9222 reads these for both drafters."""


def accepted(kind: str, *earlier: str) -> int:
    with llama("llama", ngram(kind), SIZES) as server:
        for prompt in earlier:
            dictated(server, prompt, DIGITS)
        return dictated(server, "-ABCDEFGHIJKLMNOPQRST" + "-" * 60, "ABCDEFGHIJKLMNOPQRST")["draft_n_accepted"]


def compare() -> tuple[object, object]:
    fresh = {kind: accepted(kind) for kind in ("map-k", "map-k4v")}
    cases = [(kind, length) for kind in fresh for length in (40, 120)]
    expected = {(kind, length): fresh[kind] for kind, length in cases}
    return expected, {(kind, length): accepted(kind, DIGITS * (length // 10)) for kind, length in cases}


if __name__ == "__main__":
    main(compare)
