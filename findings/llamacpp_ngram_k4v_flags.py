"""llama.cpp: `ngram-map-k4v` ignores its own flags, and obeys those of `ngram-map-k`.

`common_speculative_init` builds both drafters from `ngram_map_k`. The control sets the same sizes under both names.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama, ngram
from findings.common import main


def drafted(*flags: str) -> dict[str, int]:
    with llama("llama", ngram("map-k4v"), *flags) as server:
        return dictated(server, "0123456789" * 8, "0123456789" * 3)


def compare() -> tuple[object, object]:
    return drafted("--spec-ngram-map-k-size-n 2 --spec-ngram-map-k-size-m 4"), drafted()


if __name__ == "__main__":
    main(compare)
