"""SGLang: after a cache hit on a hybrid target, the MTP head drafts from another request's token.

A slot of the head's KV depends on the next token, so the radix key of such drafters includes it. But the tree turns
`is_eagle` off when the cache has Mamba states (`unified_tree_core.py`), and the last slot that two requests share then
holds the token that followed in the earlier one. Here two requests leave the same 64 tokens in the cache, and only
their 65th differs. No token changes. Each list counts the steps that accepted no draft, one draft and so on.

Models: `specparity models DIR --family qwen3_5`. It needs a GPU.
"""

from findings._sglang import generate, qwen3_5, tokens
from findings.common import Server, main


def after(server: Server, earlier: list[int], prompt: list[int]) -> list[int]:
    salt = str(earlier)
    generate(server, earlier, 1, cache_salt=salt)
    reply = generate(server, prompt, 12, cache_salt=salt)
    assert reply["cached_tokens"] == 64
    return list(reply["spec_correct_drafts_histogram"])


def compare() -> tuple[object, object]:
    prompts = [tokens(66, seed) for seed in range(6)]
    with qwen3_5() as server:
        same = [after(server, prompt, prompt) for prompt in prompts]
        forked = [after(server, [*prompt[:64], prompt[64] ^ 1, prompt[65]], prompt) for prompt in prompts]
    return same, forked


if __name__ == "__main__":
    main(compare)
