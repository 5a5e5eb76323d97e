"""transformers gives wrong tokens when speculation continues from a cache, as in a chat's second turn.

Plain decoding skips the tokens that the cache holds (`_prefill`). The first pass of `_assisted_decoding` sets
`next_sequence_length` to None, and so appends the whole prompt to the cache once more. The model then attends to the
history twice. No error is raised.

Models: `specparity models DIR`.
"""

from typing import Any

from findings._transformers import load, output, tokens
from findings.common import main


def second_turn(target: Any, **keywords: Any) -> list[int]:
    first = output(target, count=6)
    return tokens(target, [*first.sequences[0].tolist(), 40, 41, 42], cache=first.cache, **keywords)


def compare() -> tuple[object, object]:
    target = load("dense")
    return second_turn(target), second_turn(target, prompt_lookup_num_tokens=4)


if __name__ == "__main__":
    main(compare)
