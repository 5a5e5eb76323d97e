"""SGLang: NGRAM samples token 0 up to eleven times too often.

`fillResult` in `ngram_corpus/result.cpp` pads a tree that is not full with copies of token 0, all children of the root.
`tree_speculative_sampling_target_only` adds up the probabilities of siblings, and so counts that token once for each
copy. In the vocabularies of Llama 3 and Qwen, token 0 is "!". Here a bias gives it about 7% at every position.

Models: `specparity models DIR`. It needs a GPU.
"""

from findings._sglang import sglang, tokens
from findings.common import main

SAMPLES = 128
SAMPLING = {"max_new_tokens": 2, "temperature": 30, "logit_bias": {"0": 90}, "ignore_eos": True}


def share_of_token_zero(flags: str) -> float:
    """Among second tokens, which are the first that a verify step samples."""
    with sglang("dense", flags) as server:
        replies = server.post("/generate", input_ids=[tokens(8)] * SAMPLES, sampling_params=SAMPLING)
    return sum(reply["output_ids"][1] == 0 for reply in replies) / SAMPLES


def compare() -> tuple[object, object]:
    plain, ngram = share_of_token_zero(""), share_of_token_zero("--speculative-algorithm NGRAM")
    # That is six standard errors.
    return plain, plain if abs(ngram - plain) < 0.2 else ngram


if __name__ == "__main__":
    main(compare)
