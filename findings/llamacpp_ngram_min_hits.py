"""llama.cpp: `ngram-map-k` and `ngram-simple` ignore their `min-hits` flags.

`common_ngram_map_draft` returns the draft of `ngram-map-k` before it looks at `min_hits`, and
`common_ngram_simple_draft` is never given the value. With 1,000 hits required, a prompt of 80 tokens must get no draft,
as without speculation.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama, ngram
from findings.common import main


def drafted(*flags: str) -> int:
    with llama("llama", *flags) as server:
        return dictated(server, "0123456789" * 8, "0123456789" * 3)["draft_n"]


def compare() -> tuple[object, object]:
    strict = [drafted(ngram(kind), f"--spec-ngram-{kind}-min-hits 1000") for kind in ("map-k", "simple")]
    return [drafted()] * 2, strict


if __name__ == "__main__":
    main(compare)
