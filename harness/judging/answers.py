"""What holds for an answer in text: it keeps its query's limits, and differs from the baseline's only at a near-tie."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from enum import IntEnum

from specparity.harness.checks.numbers import first_difference
from specparity.harness.clients.queries import Answer, Choice, Listing, Query

Breach = tuple[str, str, str]
"""A claim, with what was expected and what was found."""
SHOWN = 24
"""Characters on each side of a difference."""
_PARTIAL = re.compile(r"\ufffd|^bytes:|^<0x..>$")
"""The text of a token that holds part of a character."""
_LEFT_OUT = re.compile(r"^$|^<.*>$")
"""The text of a special token, which an answer leaves out."""


class Tie(IntEnum):
    """What the baseline's logprobs say of a near-tie at the difference between two texts."""

    NONE = 0
    UNKNOWN = 1
    """Only a token that they do not list, or whose text does not show, could have led to the other."""
    SHOWN = 2


def _shared(one: str, other: str) -> int:
    return first_difference(tuple(map(ord, one)), tuple(map(ord, other)))


def _has_structure(query: Query, text: str) -> bool:
    if query.schema is None:
        return text in query.choice if query.choice else bool(re.fullmatch(query.regex or "(?s).*", text))
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def breaches(query: Query, answer: Answer) -> Iterator[Breach]:
    """What needs no baseline. Without speculation a server may break these too, so the caller looks at both."""
    if len(answer.choices) != query.n:
        yield "the number of choices is not n", str(query.n), str(len(answer.choices))
    if (answer.new_tokens or 0) > (most := query.n * query.max_new_tokens) and "max_tokens" not in query.fields:
        yield "an answer runs past max_tokens", f"at most {most} tokens", str(answer.new_tokens)
    if query.random and query.n > 2 and len({choice.said for choice in answer.choices}) == 1:
        yield "all sampled choices are equal", "choices that differ", repr(answer.choices[0].said)
    stops = query.fields.get("stop") or ()
    for choice in answer.choices:
        for stop in [stops] if isinstance(stops, str) else stops:
            if choice.text.partition(stop)[2]:
                yield (
                    "an answer goes on past its stop string",
                    f"an end at {stop!r}",
                    repr(choice.chunks or choice.text),
                )
        if choice.finish_reason is None:
            yield "an answer does not say why it ended", "a finish reason", "none"
        if choice.finish_reason == "stop" and not choice.tool_calls and not _has_structure(query, choice.text):
            yield (
                "an answer does not have its structure",
                str(query.schema or query.regex or query.choice),
                repr(choice.text),
            )


def difference(right: Choice, found: Choice) -> Breach | None:
    for part in ("reasoning", "text", "tool_calls"):
        wanted, actual = (str(getattr(choice, part)) for choice in (right, found))
        if wanted != actual:
            at = _shared(wanted, actual)
            wanted, actual = (repr(text[max(at - SHOWN, 0) : at + SHOWN]) for text in (wanted, actual))
            return f"the {part.replace('_', ' ')} changed with speculation", f"{wanted}, around character {at}", actual
    if None not in (right.finish_reason, found.finish_reason) and right.finish_reason != found.finish_reason:
        return "the finish reason changed with speculation", str(right.finish_reason), str(found.finish_reason)
    return None


def miscount(right: Answer, found: Answer) -> Breach | None:
    """Only where the limit ended every choice, as engines count the tokens after a stop in different ways."""
    cut = all(choice.finish_reason == "length" for choice in (*right.choices, *found.choices))
    if cut and right.new_tokens is not None and right.new_tokens != found.new_tokens:
        return "the usage changed with speculation", f"{right.new_tokens} tokens", str(found.new_tokens)
    return None


def _rivals(row: Listing, regret: float) -> Iterator[str | None]:
    """The tokens that noise could have put in this one's place. None stands for any that the list may lack."""
    token, own, listed = row
    if own is None or own - regret <= min(logprob for _, logprob in listed):
        yield None
    yield from (
        rival for rival, logprob in listed if own is not None and rival != token and abs(logprob - own) <= regret
    )


def _where_written(written: str, said: str, at: int) -> tuple[int, int]:
    """The range of the model's own text that a parser can have turned into character `at` of its answer."""
    start = 0
    for in_said, in_written, size in SequenceMatcher(None, said, written, autojunk=False).get_matching_blocks():
        if at < in_said + size:
            return (in_written + at - in_said,) * 2 if at > in_said else (start, in_written)
        start = in_written + size
    return start, len(written)


def near_tie(right: Choice, found: Choice, regret: float) -> Tie:
    """Whether a token within `regret` of one of the baseline's would have led to the other text.

    That is one at the difference, or an earlier one that cuts the same text into other tokens.
    """
    written, parts = "".join(token for token, _, _ in right.listings), _shared(right.said, found.said)
    first, last = _where_written(written, right.said, parts)
    # The found text as the model would have written it. Where a parser has cut or added some, that is not known.
    other, at, tie = written[:first] + found.said[parts:] if first == last else None, 0, Tie.NONE
    for row in right.listings:
        end = at + len(row[0])
        for rival in _rivals(row, regret):
            if rival is None:
                tie = max(tie, Tie.UNKNOWN)
            elif max(end, at + len(rival), at + 1) > first:
                tie = max(tie, Tie.UNKNOWN if other is None else _leads_to(other[at:], rival, not at))
            elif rival and written.startswith(rival, at):
                return Tie.SHOWN
        if (at := end) > last:
            break
    return tie


def _leads_to(text: str, token: str, first: bool) -> Tie:
    """Spaces at the start of an answer are dropped, and a stop string may end it inside a token."""
    if first:
        text, token = text.lstrip(), token.lstrip()
    if token and (text.startswith(token) or (text and token.startswith(text))):
        return Tie.SHOWN
    if _PARTIAL.search(token):
        return Tie.NONE if text[:2].isascii() else Tie.SHOWN
    if _LEFT_OUT.search(token):
        return Tie.UNKNOWN if text else Tie.SHOWN
    return Tie.NONE
