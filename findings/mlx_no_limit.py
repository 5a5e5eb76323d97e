"""With a draft model, mlx-lm crashes for `max_tokens=-1`, its documented value for no limit.

`speculative_generate_step` drafts `min(max_tokens - ntoks, num_draft_tokens)` tokens, which is then -1, and
concatenates an empty list. Its test `ntoks < max_tokens` would also withhold each of the target's own tokens.

Models: `specparity models DIR`.
"""

from findings._mlx import Model
from findings.common import main


def compare() -> tuple[object, object]:
    target, draft = Model("dense"), Model("draft_model")
    return target.tokens(max_tokens=-1), target.outcome(max_tokens=-1, draft_model=draft.network)


if __name__ == "__main__":
    main(compare)
