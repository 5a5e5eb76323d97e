"""In transformers, a Gemma 4 assistant raises TypeError unless its generation config sets `num_assistant_tokens`.

Other assistants get the default of 20. `SinglePositionMultiTokenCandidateGenerator` does not fill in the defaults, and
calls `int(None)`. This meets any such assistant that was saved without that entry.

Models: `specparity models DIR --family gemma4`.
"""

from findings._transformers import load, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("target")
    return tokens(target), outcome(target, assistant_model=load("mtp"))


if __name__ == "__main__":
    main(compare)
