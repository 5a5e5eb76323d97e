"""transformers samples from the wrong distribution with a Gemma 4 assistant.

`SinglePositionMultiTokenCandidateGenerator.get_candidates` always drafts its best token, but returns its logits as if
it had drawn from them. `_speculative_sampling` then accepts that token too often.

Models: `specparity models DIR --family gemma4`.
"""

from findings._transformers import drafter, load, shares
from findings.common import main


def compare() -> tuple[object, object]:
    return shares(load("target"), [80], 1, assistant_model=drafter("mtp"))


if __name__ == "__main__":
    main(compare)
