"""In transformers, a hybrid target cannot take back more drafts than the assistant began with.

`_assisted_decoding` tells the cache once how many recurrent states to keep: the first `num_assistant_tokens`. The
`heuristic` schedules raise that number later, and an assistant of another vocabulary can exceed it too. `crop` then
restores a wrong state or raises IndexError.

Models: `specparity models DIR --family qwen3_5`.
"""

import torch

from findings._transformers import drafter, load, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, assistant = load("target"), drafter("target", drafts=1)
    assistant.model.layers[-1].mlp = torch.nn.Identity()  # So that it is right only some of the time.
    constant = tokens(target, count=40, assistant_model=assistant)
    assistant.generation_config.num_assistant_tokens_schedule = "heuristic"
    return constant, outcome(target, count=40, assistant_model=assistant)


if __name__ == "__main__":
    main(compare)
