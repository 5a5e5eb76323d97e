"""With `num_draft_tokens=0`, which its server accepts, mlx-lm's penalties forget the output.

After each step `speculative_generate_step` drops `max(num_draft - n, 1)` tokens from `prev_tokens`, as the next draft
reads one of them again. With no draft, nothing puts that token back, and the logits processors only ever see the last
token.

Models: `specparity models DIR`.
"""

from mlx_lm.sample_utils import make_logits_processors

from findings._mlx import Model
from findings.common import main


def compare() -> tuple[object, object]:
    target, draft = Model("dense"), Model("draft_model")
    penalty = make_logits_processors(presence_penalty=50.0, presence_context_size=100)
    plain = target.tokens([10], 30, logits_processors=penalty)
    return plain, target.tokens([10], 30, logits_processors=penalty, draft_model=draft.network, num_draft_tokens=0)


if __name__ == "__main__":
    main(compare)
