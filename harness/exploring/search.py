"""Letting Hypothesis generate for as long as the caller wants more."""

import sys
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import TypeVar

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.strategies import SearchStrategy

T = TypeVar("T")


class _Enough(BaseException):
    """Hypothesis takes any `Exception` for a failure, and would run the example again."""


def search(strategy: SearchStrategy[T], seed: int, visit: Callable[[T], bool]) -> None:
    """Ends when `visit` returns False. Nothing is left in the working directory."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=sys.maxsize,
        deadline=None,
        database=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def each(example: T) -> None:
        if not visit(example):
            raise _Enough

    with TemporaryDirectory() as home, suppress(_Enough):
        set_hypothesis_home_dir(home)
        try:
            each()
        finally:
            set_hypothesis_home_dir(None)
