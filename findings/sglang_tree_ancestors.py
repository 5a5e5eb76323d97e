"""SGLang: deep trees are drafted from the wrong ancestors.

Each draft step computes `topk` rows, and `select_top_k_tokens` then ranks them anew without moving their KV. So from
the third step on, a node attends to what its row drafted earlier, which need not be its ancestors. No token changes.
Here the target drafts for itself and every node is verified. The control is the same beam search, made with prefills:
the first step must accept the greedy path as far as that search holds it.

Models: `specparity models DIR`.
"""

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import Server, main

STEPS, TOPK = 5, 2
# After so many equal tokens, it makes no difference that STANDALONE hides the first from the draft model.
PROMPT = [10] * 16 + tokens(8, 289)


def nodes(server: Server, context: list[int]) -> list[list[int]]:
    """The path to each node of the tree."""
    beam: list[tuple[float, list[int]]] = [(0, [])]
    tree = []
    for _ in range(STEPS):
        level = []
        for score, path in beam:
            reply = generate(server, context + path, 1, return_logprob=True, top_logprobs_num=TOPK)
            level += [(score + logprob, [*path, token]) for logprob, token, _ in reply["output_top_logprobs"][0]]
        tree += [path for _, path in level]
        beam = sorted(level, reverse=True)[:TOPK]
    return tree


def compare() -> tuple[object, object]:
    with sglang("dense", drafter("STANDALONE", "dense", STEPS, TOPK, 1 + TOPK + (STEPS - 1) * TOPK**2)) as server:
        root, *greedy = generate(server, PROMPT, 1 + STEPS)["output_ids"]
        depth = max(len(path) for path in nodes(server, [*PROMPT, root]) if path == greedy[: len(path)])
        return depth, generate(server, PROMPT, 2)["spec_num_correct_drafts"]


if __name__ == "__main__":
    main(compare)
