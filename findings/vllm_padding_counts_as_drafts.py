"""After a cache hit, the metrics count a step of rejected drafts that nobody drafted.

When a hit leaves one token of a prompt, the scheduler pads it to the size of a verify step. The runner's
`_get_num_drafted_and_verified` counts the slots that are not -1, but `RequestState.add_request` fills them with 0.
So the same request has a lower acceptance rate the second time, in its reply and in Prometheus.

Models: `specparity models DIR`.
"""

from findings._vllm import OWN_DRAFTER, complete, metric, steps, vllm
from findings.common import Server, main


def counts(server: Server) -> dict[str, object]:
    before = metric(server, "spec_decode_num_draft_tokens_total")
    reply = complete(server, list(range(10, 43)), max_tokens=9)
    return {"drafted": metric(server, "spec_decode_num_draft_tokens_total") - before, "accepted": steps(reply)}


def compare() -> tuple[object, object]:
    with vllm("dense", OWN_DRAFTER) as server:
        return counts(server), counts(server)


if __name__ == "__main__":
    main(compare)
