"""SGLang: in float16, DFlash ends the server at its first draft without a graph.

The eager runner casts the drafter's input embeddings to bfloat16, whatever the model's type is.

Models: `specparity models DIR --family qwen3`. It needs a GPU.
"""

from findings._sglang import DFLASH, outcome, request, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    body = request(tokens(8), 8)
    return outcome("target", f"{DFLASH} --dtype bfloat16", body), outcome("target", DFLASH, body)


if __name__ == "__main__":
    main(compare)
