"""SGLang: STANDALONE ends the server if the draft model is of a family that has an MTP head.

`ModelConfig._config_draft_model` replaces such an architecture by that of its head, whatever the algorithm is. The head
then asks for the target's hidden states, which STANDALONE does not give it. This was seen with GLM-4 MoE and Qwen3.5.

Models: `specparity models DIR --family glm4_moe`.
"""

from findings._sglang import drafter, outcome, request, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    body = request(tokens(8), 4)
    return outcome("target", "", body), outcome("target", drafter("STANDALONE", "target"), body)


if __name__ == "__main__":
    main(compare)
