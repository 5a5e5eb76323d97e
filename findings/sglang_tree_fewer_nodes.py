"""SGLang: a draft tree with no more tokens than steps ends the server at its first request.

The server starts with these flags, and the tree is a valid one. But `_compact_accept_to_front` writes a path of
`speculative_num_steps + 1` entries into a row of `speculative_num_draft_tokens`. The control has one token more.

Models: `specparity models DIR`.
"""

from findings._sglang import drafter, outcome, request, tokens
from findings.common import main


def answer(nodes: int) -> str:
    return outcome("dense", drafter("EAGLE", "sglang/eagle", steps=4, topk=2, nodes=nodes), request(tokens(8), 4))


def compare() -> tuple[object, object]:
    return answer(5), answer(4)


if __name__ == "__main__":
    main(compare)
