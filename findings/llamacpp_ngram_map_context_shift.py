"""llama.cpp: with `ngram-map-k` or `ngram-map-k4v`, a context shift ends the server.

The shift shortens the slot's tokens and does not tell the drafter. `common_ngram_map_draft` then finds its last index
beyond their end, and aborts.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    return without_and_with("--spec-type ngram-map-k", "llama", "-c 256 --context-shift", n_predict=240)


if __name__ == "__main__":
    main(compare)
