"""SGLang: with `--speculative-ngram-max-bfs-breadth 1`, NGRAM gives wrong logits and tokens.

`_handle_ngram` sets `speculative_eagle_topk` to that breadth, and at 1 the Triton and FlashAttention backends take the
drafts for a chain and ignore the tree's mask. But `Trie::buildRecency` adds a chain for each length of match, so the
tree still forks. An accepted node then attends to the nodes of other branches, and its KV stays in the cache.

Models: `specparity models DIR`. It needs a GPU.
"""

from findings._sglang import generate, sglang, teach_a_fork, tokens, wrong_logprobs
from findings.common import main


def compare() -> tuple[object, object]:
    results = []
    with sglang("dense", "--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 1") as server:
        for seed in range(3):
            prompt = tokens(8, seed)
            teach_a_fork(server, prompt, generate(server, prompt, 6)["output_ids"])
            results.append(wrong_logprobs(server, prompt, 6))
    return [right for right, _ in results], [came for _, came in results]


if __name__ == "__main__":
    main(compare)
