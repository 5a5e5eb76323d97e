"""Keeps prompts, model output and selectors from acting as anything but text."""

import re

# Control characters act on a terminal, and XML and UTF-8 cannot hold them all.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# GitHub obeys `::error::` at the start of a line, and `##[error]` anywhere. Azure has `##vso[`, TeamCity `##teamcity[`.
_LEADING_COLONS = re.compile(r"^([^\w\n:]*+:):", re.MULTILINE)
_HASHES_AND_BRACKET = re.compile(r"(##[A-Za-z]*+)\[")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def for_log(text: str) -> str:
    """`printable`, with CI runners' commands escaped. The escapes are JSON's, so a `curl` line sends the same text."""
    return _LEADING_COLONS.sub(r"\1\\u003a", _HASHES_AND_BRACKET.sub(r"\1\\u005b", printable(text)))


def one_line(text: str) -> str:
    return for_log(" ".join(text.splitlines()))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
