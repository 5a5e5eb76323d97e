"""With suffix decoding, a request with a `seed` gets another answer the second time.

`SuffixSpeculator.on_requests_finished` keeps each answer to draft from, so the second request has other drafts.
`_rejection_kernel` accepts a draft by a draw of its own, and not when the seeded sample equals it. So the tokens depend
on the drafts, and thereby on all earlier requests. The requests run alone. The control keeps no answers.

Models: `specparity models DIR`.
"""

from findings._vllm import tokens, vllm
from findings.common import main


def answers(**options: int) -> str:
    with vllm("dense", {"method": "suffix", "num_speculative_tokens": 3} | options) as server:
        seen = {tuple(tokens(server, [10, 11, 12], temperature=1, seed=1, max_tokens=12)) for _ in range(3)}
    return f"{len(seen)} different answers to 3 equal requests"


def compare() -> tuple[object, object]:
    return answers(suffix_decoding_corpus_tokens=0), answers()


if __name__ == "__main__":
    main(compare)
