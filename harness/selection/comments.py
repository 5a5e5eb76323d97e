"""Selectors as people type them, in arguments or in a pull request's comment."""

import re

from specparity.engine.errors import insist

MOST_CHARACTERS = 65_536
"""GitHub's own limit for a comment."""
CHANGED = "--changed"
FAILED = "--failed"

_TRIGGER = re.compile(r"/[\w-]+:?")
_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^\s,;])+")
_QUOTES = re.compile("[`'\"\u2018\u2019\u201c\u201d\u200b\ufeff]")


def first_line(text: str) -> str:
    insist(len(text) <= MOST_CHARACTERS, f"a selector or comment is longer than {MOST_CHARACTERS:,} characters")
    return next(iter(_QUOTES.sub("", text).strip().splitlines()), "")


def words(text: str) -> list[str]:
    """The selectors in one argument. Only its first line counts, and a leading `/trigger` is dropped."""
    found = ["".join(word.split()).rstrip(".:") for word in _WORD.findall(first_line(text))]
    if found and _TRIGGER.fullmatch(found[0]):
        found[0] = FAILED if "failed" in found[0].lower() else ""
    # Phones turn two hyphens into a dash.
    return [re.sub("^[\u2013\u2014]", "--", word) for word in found if word]
