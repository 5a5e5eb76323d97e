"""llama.cpp: a request without a limit drafts no more than the slot's previous request had left.

`has_budget` returns early for such a request, without setting `n_remaining`, and nothing resets that between requests.
`get_n_draft_max` still reads it. After a request that ended one token before its limit, speculation is off.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import complete, counts, drafter, llama
from findings.common import main


def compare() -> tuple[object, object]:
    with llama("llama", "-c 256", drafter("llama")) as server:
        fresh = counts(complete(server, n_predict=-1))
        complete(server, n_predict=2, ignore_eos=False, logit_bias=[[2, 100]])  # ends at once, with the EOS
        return fresh, counts(complete(server, n_predict=-1))


if __name__ == "__main__":
    main(compare)
