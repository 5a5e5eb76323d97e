"""Block verification accepts a draft that the request forbids, if no token may follow that draft.

Here a grammar and `allowed_token_ids` together leave only one answer, and the drafts spell the other. The row of logits
after the first draft is all -inf, so `_compute_global_logsumexp` gives NaN. `_compute_cumulative_log_p_kernel` and
`_rejection_kernel` each turn that NaN into a probability of 1. The control is standard rejection sampling.

Models: `specparity models DIR`.
"""

from urllib.error import HTTPError

from findings._vllm import NGRAM, complete, vllm
from findings.common import main

EOS = 2


def answer(method: str) -> str:
    with vllm("dense", NGRAM | {"prompt_lookup_max": 1, "rejection_sample_method": method}) as server:
        allowed = server.post("/tokenize", prompt="=no")["tokens"]
        limits = {"structured_outputs": {"regex": "=(yes|no)"}, "allowed_token_ids": [*allowed, EOS]}
        try:
            return str(complete(server, "a=yes b", temperature=1, ignore_eos=False, **limits)["choices"][0]["text"])
        except HTTPError as error:
            return f"HTTP {error.code}, after {server.logged('grammar rejected')}"


def compare() -> tuple[object, object]:
    return answer("standard"), answer("block")


if __name__ == "__main__":
    main(compare)
