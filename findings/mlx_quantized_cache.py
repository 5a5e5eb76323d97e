"""With a draft model and `kv_bits`, mlx-lm stops updating the caller's prompt cache.

`speculative_generate_step` slices `prompt_cache` into two new lists, and `maybe_quantize_kv_cache` puts the quantized
layers into those. The caller's list keeps the old layers, which end where quantization began. The server files them
under the whole conversation, so a later turn lacks all that came after.

Models: `specparity models DIR`.
"""

from typing import Any

from mlx_lm.models.cache import make_prompt_cache

from findings._mlx import Model
from findings.common import main


def cached(target: Model, **keywords: Any) -> str:
    cache = make_prompt_cache(target.network)
    if "draft_model" in keywords:
        cache += make_prompt_cache(keywords["draft_model"])
    target.tokens(prompt_cache=cache, kv_bits=8, quantized_kv_start=0, **keywords)
    return f"a {type(cache[0]).__name__} of {cache[0].offset} tokens"


def compare() -> tuple[object, object]:
    target = Model("dense")
    # The last token is an accepted draft, so the target has read it.
    return cached(target), cached(target, draft_model=Model("dense").network, num_draft_tokens=4)


if __name__ == "__main__":
    main(compare)
