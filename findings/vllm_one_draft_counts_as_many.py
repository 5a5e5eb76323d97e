"""With `draft_model` and a dynamic draft length of 1, each step counts `num_speculative_tokens` drafts.

For one draft, `StandaloneARSpeculator.propose` returns a tensor of one column. The runner's `sample_tokens` then has no
columns to mark as empty, and its assignment broadcasts that draft to all slots. So a target that drafts for itself
reports an acceptance rate of 25%. The control is the same draft length without a schedule.

Models: `specparity models DIR`.
"""

from findings._vllm import OWN_DRAFTER, complete, vllm
from findings.common import main


def rate(**speculation: object) -> float:
    with vllm("dense", OWN_DRAFTER | speculation) as server:
        reply = complete(server, [10, 11, 12], max_tokens=9)
    return float(reply["metrics"]["speculative_decoding"]["draft_acceptance_rate"])


def compare() -> tuple[object, object]:
    dynamic = rate(num_speculative_tokens=4, num_speculative_tokens_per_batch_size=[[1, 8, 1]])
    return rate(num_speculative_tokens=1), dynamic


if __name__ == "__main__":
    main(compare)
