"""transformers crashes if an assistant of another vocabulary needs more tokens for the text than the target.

The generators for two tokenizers set `_last_ids_length` in the target's tokens, and `_update_past_and_masks` subtracts
a length in the assistant's from it. If the assistant's text is the longer, rejected drafts stay in its cache, and it is
left with no token to read.

Models: HuggingFaceTB/SmolLM2-135M and distilbert/distilgpt2.
"""

from findings._transformers import drafter, load, outcome, tokenizer, tokens
from findings.common import main

TARGET, ASSISTANT = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
CODE = "def total(rows):\n    result = 0\n    for row in rows:\n        for cell in row:\n"
"""GPT-2 spends a token on each space of an indentation."""


def compare() -> tuple[object, object]:
    target, words = load(TARGET), tokenizer(TARGET)
    assistant = {"assistant_model": drafter(ASSISTANT), "tokenizer": words, "assistant_tokenizer": tokenizer(ASSISTANT)}
    prompt, best_only = words.encode(CODE), {"do_sample": True, "top_k": 1}
    return tokens(target, prompt, **best_only), outcome(target, prompt, **best_only, **assistant)


if __name__ == "__main__":
    main(compare)
