"""Prompts for the bundled models: uniform over the ordinary tokens, and fixed, because the goldens depend on them."""

from random import Random

from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Prompts

_EOS, _FIRST_ORDINARY, _VOCABULARY = 2, 3, 256
_SEEDS_WITH_EOS = (107, 132, 142, 105, 131, 100)
"""On every bundled target, some of these prompts lead to an EOS within 20 tokens."""
_REVEALING = ((1058, 21), (1002, 5), (1030, 5), (1045, 9), (1048, 14), (1002, 14), (1009, 14), (1010, 14))
"""Seeds and lengths, from `python -m tools.revealing`."""


def random_prompt(seed: int, length: int) -> Tokens:
    """Ordinary tokens from a seed. It uses `Random.random`, the one method whose stream Python promises to keep."""
    generator = Random(seed)
    return tuple(_FIRST_ORDINARY + int(generator.random() * (_VOCABULARY - _FIRST_ORDINARY)) for _ in range(length))


def tiny_prompts() -> Prompts:
    plain = random_prompt(30, 6)
    return Prompts(
        short=tuple(random_prompt(seed, length) for seed, length in enumerate((4, 8, 1, 15, 2, 16, 7, 17))),
        long=tuple(random_prompt(seed, length) for seed, length in enumerate((41, 64, 111), 10)),
        repetitive=tuple(random_prompt(seed, 10) for seed in _SEEDS_WITH_EOS),
        odd=((0,), (_EOS,), (*plain, _EOS, *plain), (*plain, _EOS), (_VOCABULARY - 1,) * 9, (0, 1, 0, 1, 0)),
        new_tokens=40,
        revealing=tuple(random_prompt(*one) for one in _REVEALING),
    )
