"""llama.cpp: under speculation, tokens are reported with a logprob of 0 and no alternatives.

`update_slots` never calls `populate_token_probs` for the tokens of a verify step, and gives each a probability of 1.

Models: `python -m rigs.gguf_tiny DIR`.
"""

from findings._llamacpp import complete, drafter, llama
from findings.common import main


def logprobs(*flags: str) -> list[tuple[float, int]]:
    with llama("llama", *flags) as server:
        rows = complete(server, n_predict=6, n_probs=2)["completion_probabilities"]
    return [(round(row["logprob"], 2), len(row["top_logprobs"])) for row in rows]


def compare() -> tuple[object, object]:
    return logprobs(), logprobs(drafter("llama"))


if __name__ == "__main__":
    main(compare)
