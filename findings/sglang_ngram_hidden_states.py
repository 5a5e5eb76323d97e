"""SGLang: under NGRAM, `return_hidden_states` gives the states of rejected drafts.

The scheduler reads a step's states from the first rows of the request's tree. EAGLE moves the accepted path there, in
`_finalize_accept_tree_path`. `NGRAMWorker.forward_batch_generation` moves the tokens and the KV, and not the states.
Each output token is listed with the position whose state came with it, or with None if it is that of no position.

Models: `specparity models DIR`.
"""

from findings._sglang import generate, nearest, sglang, teach_a_fork, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    prompt = tokens(8)
    with sglang("dense", "--enable-return-hidden-states") as server:
        plain = generate(server, prompt, 6, return_hidden_states=True)
    with sglang("dense", "--enable-return-hidden-states --speculative-algorithm NGRAM") as server:
        teach_a_fork(server, prompt, plain["output_ids"])
        ngram = generate(server, prompt, 6, return_hidden_states=True)
    assert ngram["output_ids"] == plain["output_ids"]
    # The first entry holds the prompt's states.
    right, came = plain["hidden_states"][1:], ngram["hidden_states"][1:]
    return nearest(right, right), nearest(came, right)


if __name__ == "__main__":
    main(compare)
