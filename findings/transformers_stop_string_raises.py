"""transformers raises ValueError for any stop string if there is an assistant model.

`AssistedCandidateGenerator` copies the target's generation config, with its `stop_strings`, and calls the assistant's
`generate` without the tokenizer. The error asks for a tokenizer that the user did pass. `token_healing` fails in the
same way.

Models: `specparity models DIR`.
"""

from findings._transformers import drafter, load, outcome, tokenizer, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, stop = load("dense"), {"stop_strings": ["zz"], "tokenizer": tokenizer("dense")}
    return tokens(target, **stop), outcome(target, **stop, assistant_model=drafter("draft_model"))


if __name__ == "__main__":
    main(compare)
