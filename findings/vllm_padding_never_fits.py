"""A cache hit stalls the server for good if the token budget is smaller than a verify step.

When a hit leaves one token of a prompt, `Scheduler.schedule` pads it to the size of a verify step, and waits for a step
with that much room. Start-up accepts a budget that never has it, and other requests get fewer drafts under it.
The request stays at the head of the queue, so nothing behind it runs either.

Models: `specparity models DIR`.
"""

from concurrent.futures import ThreadPoolExecutor, wait

from findings._vllm import GREEDY, NGRAM, vllm
from findings.common import main

REQUEST = GREEDY | {"prompt": list(range(10, 43)), "max_tokens": 4}
SIXTEEN = NGRAM | {"num_speculative_tokens": 16}


def compare() -> tuple[object, object]:
    with ThreadPoolExecutor() as pool, vllm("dense --max-num-batched-tokens 16", SIXTEEN) as server:
        first = server.outcome("/v1/completions", **REQUEST)
        second = pool.submit(server.outcome, "/v1/completions", **REQUEST)
        return first, second.result() if wait([second], timeout=30).done else "no answer in 30 s"


if __name__ == "__main__":
    main(compare)
