"""transformers crashes on a prompt of special tokens alone if the assistant has another vocabulary.

`convert_source_tokens_to_target_tokens` decodes the prompt with `skip_special_tokens`, so a lone BOS becomes an empty
text. If the assistant's tokenizer adds no BOS of its own, `get_candidates` calls the assistant with no tokens at all.

Models: `specparity models DIR`.
"""

from findings._transformers import load, other_vocabulary, outcome, tokenizer, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, prompt = load("dense"), [tokenizer("dense").bos_token_id]
    return tokens(target, prompt, 4), outcome(target, prompt, 4, **other_vocabulary())


if __name__ == "__main__":
    main(compare)
