"""In transformers, `top_p` makes prompt lookup drop good drafts.

To find forbidden tokens, `PromptLookupCandidateGenerator.get_candidates` runs the logits processors on logits that are
all equal. `TopPLogitsWarper` then removes a fixed share of the vocabulary, whatever the model thinks, and no draft may
hold such a token. The output stays right.

Models: `specparity models DIR`.
"""

from typing import Any

from findings._transformers import load, passes, tokens
from findings.common import main


def drafted(target: Any, **keywords: Any) -> str:
    """The prompt holds every token once, and then begins again."""
    prompt = [*range(target.config.vocab_size), 0, 1]
    with passes(target) as seen:
        tokens(target, prompt, 256, do_sample=True, prompt_lookup_num_tokens=250, max_time=0.0, **keywords)
    return f"{seen[0]['input_ids'].shape[1] - len(prompt)} drafts in the first step"


def compare() -> tuple[object, object]:
    target = load("dense")
    return drafted(target), drafted(target, top_p=0.9)


if __name__ == "__main__":
    main(compare)
