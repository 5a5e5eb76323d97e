"""mlx-lm gives wrong tokens with a draft model once a sliding window is full.

`speculative_generate_step` checks only at its start that the cache can be trimmed. A full `RotatingKVCache` cannot, so
`trim_prompt_cache` does nothing for any layer, and rejected drafts stay in the target's cache.

Models: `specparity models DIR --family gemma4`.
"""

from findings._mlx import Model
from findings.common import main


def compare() -> tuple[object, object]:
    target, draft = Model("target"), Model("target", sliding_window=2)  # The draft model is often wrong.
    return target.tokens(count=30), target.tokens(count=30, draft_model=draft.network)


if __name__ == "__main__":
    main(compare)
