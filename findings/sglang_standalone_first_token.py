"""SGLang: STANDALONE hides the prompt's first token from the draft model.

`StandaloneDraftWorker` inherits EAGLE's `_draft_extend_for_prefill`, which shifts the prompt left by one token. An
ordinary model thus drafts without the first token, which is usually BOS. No token changes, but acceptance falls: a
target that drafts for itself should have every draft accepted.

Models: `specparity models DIR`.
"""

from findings._sglang import drafter, generate, sglang, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    with sglang("dense", drafter("STANDALONE", "dense")) as server:
        reply = generate(server, tokens(8), 17)
    return reply["spec_num_proposed_drafts"], reply["spec_num_correct_drafts"]


if __name__ == "__main__":
    main(compare)
