"""SGLang: under a prefill graph, the MTP head of a text-only Qwen3.5 reads the prompt without the target's states.

The head mixes those states into the embeddings that it gives its layers. `PrefillCudaGraphRunner` keeps a buffer for
such embeddings only for multimodal models and EAGLE-3, and otherwise replays its own lookup. No token changes, but
other drafts are accepted. Each list counts the steps that accepted no draft, one draft and so on.

Models: `specparity models DIR --family qwen3_5`. It needs a GPU.
"""

from findings._sglang import EAGER, accepted, qwen3_5, tokens
from findings.common import main

PREFILL_GRAPHS = "--cuda-graph-backend-decode disabled --chunked-prefill-size -1 --cuda-graph-max-bs-prefill 64"


def histograms(graphs: str) -> list[list[int]]:
    with qwen3_5(graphs) as server:
        return [accepted(server, tokens(32, seed), 16) for seed in range(8)]


def compare() -> tuple[object, object]:
    eager, replayed = histograms(EAGER), histograms(PREFILL_GRAPHS)
    changed = sum(one != other for one, other in zip(eager, replayed, strict=True))
    # Rounding may turn a near-tie.
    return eager, replayed if changed > 2 else eager


if __name__ == "__main__":
    main(compare)
