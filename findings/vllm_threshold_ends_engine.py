"""A cache hit ends the engine if `--long-prefill-token-threshold` is not above `num_speculative_tokens`.

When a hit leaves one token of a prompt, `Scheduler.schedule` pads it to the size of a verify step. If another request
is running, it then cuts that to the threshold, and fails its own `assert num_new_tokens == 1 + self.num_spec_tokens`.

Models: `specparity models DIR`.
"""

from findings._vllm import GREEDY, OWN_DRAFTER, busy, vllm
from findings.common import main

REQUEST = GREEDY | {"prompt": list(range(10, 43)), "max_tokens": 2}


def compare() -> tuple[object, object]:
    with vllm("dense --long-prefill-token-threshold 6", OWN_DRAFTER | {"num_speculative_tokens": 7}) as server:
        first = server.outcome("/v1/completions", **REQUEST)
        with busy(server):
            second = server.outcome("/v1/completions", **REQUEST)
        print(server.logged("assert num_new_tokens"))
    return first, second


if __name__ == "__main__":
    main(compare)
