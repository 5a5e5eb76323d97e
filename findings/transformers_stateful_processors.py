"""transformers gives wrong tokens for `guidance_scale` and for the SynthID watermark under speculation.

Both logits processors keep a state, and take each call for one more token of the output. `_assisted_decoding` also
calls them for drafts that it rejects, the drafter calls the same objects, and nothing rolls them back. No error is
raised.

Models: `specparity models DIR`.
"""

from typing import Any

from transformers import SynthIDTextWatermarkingConfig

from findings._transformers import load, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, watermark = load("dense"), SynthIDTextWatermarkingConfig(keys=list(range(9)), ngram_len=3)
    options: list[dict[str, Any]] = [{"guidance_scale": 2.0}, {"watermarking_config": watermark}]
    plain = [tokens(target, **option) for option in options]
    return plain, [tokens(target, **option, prompt_lookup_num_tokens=4) for option in options]


if __name__ == "__main__":
    main(compare)
