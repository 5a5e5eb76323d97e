"""With a draft model, mlx-lm's server drops a token of the prompt at a cache hit.

`generate_step` leaves every token that it yielded in the prompt cache, and the server files the cache under all of
them. `speculative_generate_step` has not yet read its last token, unless that was an accepted draft. The cache is then
one shorter than its key, so a later hit resumes one token too late. The same greedy request gets another answer the
second time.

Models: `specparity models DIR`.
"""

from findings.common import main, serve

REQUEST = {"prompt": "red apple, green pear", "max_tokens": 8, "temperature": 0}


def twice(flags: str = "") -> list[str]:
    with serve(f"mlx_lm.server --model dense {flags}") as server:
        return [server.post("/v1/completions", **REQUEST)["choices"][0]["text"] for _ in range(2)]


def compare() -> tuple[object, object]:
    return twice(), twice("--draft-model draft_model")


if __name__ == "__main__":
    main(compare)
