"""With a draft model, mlx-lm splits a prompt cache wrongly if the target's layers share keys and values.

`speculative_generate_step` takes the first `len(model.layers)` entries for the target's. Gemma 3n and Gemma 4 E2B and
E4B have fewer caches than layers, so the target takes some of the draft model's. The server always passes a prompt
cache, built as it is here.

Models: `specparity models DIR --family gemma4`.
"""

from mlx_lm.models.cache import make_prompt_cache

from findings._mlx import Model
from findings.common import main


def compare() -> tuple[object, object]:
    target, draft = (Model("target", num_kv_shared_layers=shared, sliding_window=512) for shared in (2, 0))
    cache = make_prompt_cache(target.network) + make_prompt_cache(draft.network)
    return target.tokens(draft_model=draft.network), target.outcome(draft_model=draft.network, prompt_cache=cache)


if __name__ == "__main__":
    main(compare)
