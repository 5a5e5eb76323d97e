"""transformers samples from the wrong distribution with an assistant of another vocabulary.

`AssistantToTargetTranslator` orders the rows of the pruned head as `get_vocab()` lists the tokens, which for a fast
tokenizer is arbitrary. `get_target_logits` takes them to be in the order of their ids. So the verifier gets the
drafter's probabilities shuffled, accepts far too many drafts, and the samples lean to the assistant's.

Models: `specparity models DIR`.
"""

from findings._transformers import load, other_vocabulary, shares
from findings.common import main


def compare() -> tuple[object, object]:
    return shares(load("dense"), [10], 0, **other_vocabulary())


if __name__ == "__main__":
    main(compare)
