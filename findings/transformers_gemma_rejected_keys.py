"""In transformers, a Gemma 4 assistant attends to drafts that were rejected.

`SinglePositionMultiTokenCandidateGenerator.get_candidates` cuts the target's keys and values at the length of
`input_ids`. That is one too many, as the target has not read the last token, and it cuts nothing from a full sliding
window. So after a rejection the assistant drafts other tokens than it does for the same text as a prompt. The output
stays right.

Models: `specparity models DIR --family gemma4`.
"""

from typing import Any

from findings._transformers import PROMPT, drafter, load, passes, tokens
from findings.common import main


def drafts(target: Any, assistant: Any, prompt: list[int], count: int) -> dict[int, list[int]]:
    """The drafts of each step, by the number of tokens that the target had read before it."""
    with passes(target) as seen:
        tokens(target, prompt, count, assistant_model=assistant)
    return {int(one["position_ids"][0, 0]): one["input_ids"][0, 1:].tolist() for one in seen[1:]}


def compare() -> tuple[object, object]:
    target, assistant = load("target"), drafter("mtp")
    text = PROMPT + tokens(target, count=60)
    running = {read: step for read, step in drafts(target, assistant, PROMPT, 60).items() if len(step) == 4}
    fresh = {read: drafts(target, assistant, text[:read], 6)[read] for read in running}
    differing = [read for read in running if fresh[read] != running[read]]
    return {read: fresh[read] for read in differing}, {read: running[read] for read in differing}


if __name__ == "__main__":
    main(compare)
