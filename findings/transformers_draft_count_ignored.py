"""transformers ignores `num_assistant_tokens` as an argument of `generate`.

`generate` accepts it, like any field of the generation config. But `AssistedCandidateGenerator` reads it, its schedule
and the confidence threshold only from the assistant's own config. No warning is given.

Models: `specparity models DIR`.
"""

from findings._transformers import count_passes, drafter, load
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("dense")
    in_config = count_passes(target, count=40, assistant_model=drafter("dense", drafts=1))
    return in_config, count_passes(target, count=40, assistant_model=drafter("dense"), num_assistant_tokens=1)


if __name__ == "__main__":
    main(compare)
