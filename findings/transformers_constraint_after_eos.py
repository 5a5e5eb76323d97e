"""In transformers, a constraint that ends with EOS raises ValueError under speculation.

`_assisted_decoding` runs the logits processors after every draft, even after a drafted EOS. A
`prefix_allowed_tokens_fn` that walks a trie allows nothing there, and `PrefixConstrainedLogitsProcessor` raises. Plain
decoding of one sequence never asks beyond the EOS.

Models: `specparity models DIR`.
"""

import torch

from findings._transformers import PROMPT, drafter, load, outcome, tokens
from findings.common import main

EOS = 2
ANSWER = [40, 41, EOS]


def allowed(_: int, ids: torch.Tensor) -> list[int]:
    done = len(ids) - len(PROMPT)
    return ANSWER[done : done + 1]


def compare() -> tuple[object, object]:
    target, constraint = load("dense"), {"prefix_allowed_tokens_fn": allowed, "eos_token_id": EOS}
    plain = tokens(target, PROMPT, 12, **constraint)
    return plain, outcome(target, PROMPT, 12, **constraint, assistant_model=drafter("draft_model"))


if __name__ == "__main__":
    main(compare)
