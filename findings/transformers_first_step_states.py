"""transformers returns the prompt's hidden states for the drafts that its first step accepts.

The first pass of `_assisted_decoding` reads the prompt and the drafts together. `_split_model_outputs` takes the states
of the new tokens from row 0 on, and not from the prompt's end. It slices the attentions in the same way.

Models: `specparity models DIR`.
"""

from typing import Any

from findings._transformers import drafter, load, output
from findings.common import main


def states(target: Any, **keywords: Any) -> list[int]:
    """For each new token, the one that the head reads from its last hidden state."""
    steps = output(target, count=8, output_hidden_states=True, **keywords).hidden_states
    return [int(target.lm_head(layers[-1][0, -1]).argmax()) for layers in steps]


def compare() -> tuple[object, object]:
    target = load("dense")
    return states(target), states(target, assistant_model=drafter("dense"))


if __name__ == "__main__":
    main(compare)
