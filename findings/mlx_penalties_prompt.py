"""With a draft model, mlx-lm's penalties see only the last token of the prompt.

`generate_step` gives the logits processors the whole prompt. In `speculative_generate_step`, `_prefill` does not add
what it reads to `prev_tokens`, so greedy output changes.

Models: `specparity models DIR`.
"""

from mlx_lm.sample_utils import make_logits_processors

from findings._mlx import PROMPT, Model
from findings.common import main


def compare() -> tuple[object, object]:
    target, draft = Model("dense"), Model("draft_model")
    prompt = PROMPT + target.tokens(count=6) + PROMPT[-6:]
    penalty = make_logits_processors(repetition_penalty=5.0, repetition_context_size=100)
    plain = target.tokens(prompt, logits_processors=penalty)
    return plain, target.tokens(prompt, logits_processors=penalty, draft_model=draft.network)


if __name__ == "__main__":
    main(compare)
