"""transformers applies the temperature and top-p twice to an assistant's logits.

`AssistedCandidateGenerator` passes the target's logits processors, which hold the warpers, together with a generation
config from which the assistant's `generate` builds them again. The samples stay right, but drafts are lost: a model
that drafts for itself is always accepted at temperature 1, and not at any other.

Models: `specparity models DIR`.
"""

from findings._transformers import count_passes, drafter, load
from findings.common import main


def compare() -> tuple[object, object]:
    target, sampling = load("dense"), {"do_sample": True, "assistant_model": drafter("dense")}
    return count_passes(target, count=200, **sampling), count_passes(target, count=200, **sampling, temperature=0.6)


if __name__ == "__main__":
    main(compare)
