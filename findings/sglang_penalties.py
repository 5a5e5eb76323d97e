"""SGLang: penalties miss accepted drafts.

Every node of a step gets the penalties that held before the step, so greedy tokens change.

Models: `specparity models DIR`.
"""

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import main

# The bias leaves eight tokens, so the penalty decides at every position.
SAMPLING = {"frequency_penalty": 2, "logit_bias": {str(token): 50 for token in range(10, 18)}}


def answer(flags: str) -> object:
    with sglang("dense", flags) as server:
        return generate(server, tokens(8), 24, SAMPLING)["output_ids"]


def compare() -> tuple[object, object]:
    return answer(""), answer(drafter("EAGLE", "sglang/eagle"))


if __name__ == "__main__":
    main(compare)
