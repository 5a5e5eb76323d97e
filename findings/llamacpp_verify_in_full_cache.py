"""llama.cpp: when drafts do not fit a shared KV cache, requests fail that would have fitted.

`update_slots` then decodes the batch in smaller parts. But it verifies every slot's draft after the first part, with
indices into the whole batch. The requests get HTTP 500, or the server aborts for want of logits.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import drafter, without_and_with
from findings.common import main


def compare() -> tuple[object, object]:
    prompts = [list(range(10, 130)), list(range(100, 220))]
    three_zeros = {"logit_bias": [["0", 100]], "stop": ["000"]}
    return without_and_with(drafter("llama", 16), "llama", "-np 2 -kvu -c 256", prompt=prompts, **three_zeros)


if __name__ == "__main__":
    main(compare)
