"""SGLang: with a sliding window, a draft tree gives wrong logits and tokens on the Triton backend.

`_fwd_kernel` in `extend_attention.py` counts the window from a node's index in the tree, and not from its depth. So
once the window is full, a node misses as many of its oldest keys as those two differ. The control is a prefill of the
same tokens.

Models: `specparity models DIR --family gpt_oss`.
"""

from findings._sglang import drafter, sglang, tokens, wrong_logprobs
from findings.common import main


def compare() -> tuple[object, object]:
    tree = drafter("EAGLE3", "eagle3", steps=2, topk=4, nodes=8)
    with sglang("target", f"{tree} --moe-runner-backend triton") as server:
        return wrong_logprobs(server, tokens(20), 24)


if __name__ == "__main__":
    main(compare)
