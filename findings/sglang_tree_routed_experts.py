"""SGLang: with a draft tree, `return_routed_experts` gives the experts of rejected drafts.

The capturer files each node's experts under the KV slot in which the node was verified. Then
`move_accept_tokens_to_target_kvcache` moves the accepted path to the first slots, and the experts stay behind. The
control is a prefill of the same tokens.

Models: `specparity models DIR --family qwen3_moe`. It needs a GPU.
"""

import base64
from array import array
from typing import Any

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import main

PROMPT, COUNT = tokens(8), 32


def experts(reply: dict[str, Any]) -> list[list[int]]:
    """Those of all layers, for each token but the last."""
    flat = array("i", base64.b64decode(reply["routed_experts"]))
    width = len(flat) // (len(PROMPT) + COUNT - 1)
    return [sorted(flat[start : start + width]) for start in range(0, len(flat), width)]


def compare() -> tuple[object, object]:
    tree = drafter("EAGLE3", "eagle3", steps=2, topk=4, nodes=8)
    with sglang("target", f"{tree} --enable-return-routed-experts --moe-runner-backend triton") as server:
        decoded = generate(server, PROMPT, COUNT, return_routed_experts=True)
        prefilled = generate(server, PROMPT + decoded["output_ids"][:-1], 1, return_routed_experts=True)
    pairs = zip(experts(prefilled), experts(decoded), strict=True)
    wrong = [position for position, (right, came) in enumerate(pairs) if right != came]
    # Rounding may turn a near-tie of the router.
    return [], wrong if len(wrong) > 2 else []


if __name__ == "__main__":
    main(compare)
