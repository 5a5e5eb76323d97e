"""In transformers, drafts near the length limit overrun a static cache.

A static cache has room for `max_length` - 1 tokens. Prompt lookup, MTP and DFlash draft their full number however few
tokens are left, and `_assisted_decoding` cuts the surplus only after the target's pass. That pass raises IndexError.

Models: `specparity models DIR`.
"""

from findings._transformers import PROMPT, load, outcome, tokens
from findings.common import main


def compare() -> tuple[object, object]:
    target, static = load("dense"), {"cache_implementation": "static", "disable_compile": True}
    return tokens(target, PROMPT, 4, **static), outcome(target, PROMPT, 4, **static, prompt_lookup_num_tokens=10)


if __name__ == "__main__":
    main(compare)
