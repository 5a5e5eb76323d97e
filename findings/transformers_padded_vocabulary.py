"""transformers cannot sample with an assistant whose tokens are all the target's, if the two heads differ in size.

Qwen2.5-7B and Qwen2.5-0.5B are such a pair: `generate` demands both tokenizers for them. `AssistantToTargetTranslator`
sets `assistant_overlap_token_ids` only if it has tokens to prune, but `get_target_ids` reads it anyway, and raises
AttributeError.

Models: `specparity models DIR`.
"""

from findings._transformers import drafter, load, outcome, tokenizer, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target = load("dense")
    target.resize_token_embeddings(264, mean_resizing=False)
    both = {"tokenizer": tokenizer("dense"), "assistant_tokenizer": tokenizer("dense")}
    return tokens(target), outcome(target, do_sample=True, top_k=1, **both, assistant_model=drafter("draft_model"))


if __name__ == "__main__":
    main(compare)
