"""transformers raises for `bad_words_ids` and `sequence_bias` with an assistant of another vocabulary.

`_get_candidate_generator` hands the target's logits processors to the assistant, although their ids are the target's.
`SequenceBiasLogitsProcessor` sizes its bias at its first call, which is the assistant's, and then does not fit the
target's logits.

Models: `specparity models DIR`.
"""

from findings._transformers import load, other_vocabulary, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, banned = load("dense"), [[5, 6]]
    return tokens(target, bad_words_ids=banned), outcome(target, bad_words_ids=banned, **other_vocabulary())


if __name__ == "__main__":
    main(compare)
