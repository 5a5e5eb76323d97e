"""llama.cpp: `ngram-map-k4v` picks the most frequent continuation, and then drafts another.

`common_ngram_map_draft` counts the continuations of a key and chooses `slot_max`. But it copies the draft from
`match_pos`, the latest match, and not from that value. Here `AB` is followed eight times by `1234` and once by `5678`,
and it must not matter where that one stands.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import dictated, llama, ngram
from findings.common import main


def accepted(prompt: str) -> dict[str, int]:
    sizes = "--spec-ngram-map-k-size-n 2 --spec-ngram-map-k-size-m 4"  # which build 9222 reads for this drafter
    with llama("llama", ngram("map-k4v"), sizes) as server:
        return dictated(server, f"-{prompt}--------A", "B1234Z")


def compare() -> tuple[object, object]:
    return accepted("AB5678" + "AB1234" * 8), accepted("AB1234" * 8 + "AB5678")


if __name__ == "__main__":
    main(compare)
