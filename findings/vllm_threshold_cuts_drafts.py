"""`--long-prefill-token-threshold` also cuts the drafts of decoding requests.

`Scheduler.schedule` applies the threshold to every running request once there are two. With a threshold of 4, a step
verifies three drafts, although the drafter runs for all seven. The target drafts for itself here, so all are right.

Models: `specparity models DIR`.
"""

from findings._vllm import OWN_DRAFTER, busy, complete, steps, vllm
from findings.common import main


def compare() -> tuple[object, object]:
    with vllm("dense --long-prefill-token-threshold 4", OWN_DRAFTER | {"num_speculative_tokens": 7}) as server:
        alone = max(steps(complete(server, [10, 11, 12])))
        with busy(server):
            beside_another = max(steps(complete(server, [10, 11, 12])))
    return f"up to {alone} drafts accepted a step", f"up to {beside_another} drafts accepted a step"


if __name__ == "__main__":
    main(compare)
