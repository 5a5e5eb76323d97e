"""What holds for an answer in text: it keeps its query's limits, and differs from the baseline's only at a near-tie."""

import json
import re
from collections.abc import Iterator

from specparity.harness.checks.numbers import first_difference
from specparity.harness.clients.queries import Answer, Choice, Listing, Query

Breach = tuple[str, str, str]
"""A claim, with what was expected and what was found."""
SHOWN = 24
"""Characters on each side of a difference."""
_UNREADABLE = re.compile(r"\ufffd|^bytes:|^$|^<.*>$")
"""The text of a token that holds part of a character, or that an answer leaves out."""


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
        if choice.finish_reason == "stop" and not choice.tool_calls and not _has_structure(query, choice.text):
            yield (
                "an answer does not have its structure",
                str(query.schema or query.regex or query.choice),
                repr(choice.text),
            )


def difference(right: Choice, found: Choice) -> Breach | None:
    """A stream need not say why it ended."""
    for part in ("reasoning", "text", "tool_calls"):
        wanted, actual = (str(getattr(choice, part)) for choice in (right, found))
        if wanted != actual:
            at = _shared(wanted, actual)
            wanted, actual = (repr(text[max(at - SHOWN, 0) : at + SHOWN]) for text in (wanted, actual))
            return f"the {part.replace('_', ' ')} changed with speculation", f"{wanted}, around character {at}", actual
    if None not in (right.finish_reason, found.finish_reason) and right.finish_reason != found.finish_reason:
        return "the finish reason changed with speculation", str(right.finish_reason), str(found.finish_reason)
    return None


def _rivals(row: Listing, regret: float) -> list[str]:
    """The tokens that noise could have put in this one's place. "" stands for any that the list may lack."""
    token, own, listed = row
    if own is None or own - regret <= min(logprob for _, logprob in listed):
        return [""]
    return [rival for rival, logprob in listed if rival != token and abs(logprob - own) <= regret]


def near_tie(right: Choice, found: Choice, regret: float) -> bool:
    """Whether a token within `regret` of one of the baseline's would have led to the other text.

    The baseline's tokens are laid along its text. Where a parser has rewritten that, any later near-tie counts.
    """
    text, other = right.said, found.said
    parts, at = _shared(text, other), 0
    for number, row in enumerate(right.listings):
        token = row[0] if text.startswith(row[0], at) else row[0].lstrip()
        if not (text.startswith(token, at) or (at + len(token) > len(text) and token.startswith(text[at:]))):
            return any(_rivals(later, regret) for later in right.listings[number:])
        for rival in _rivals(row, regret):
            reaches = at + max(len(token), len(rival), 1) > parts or (rival and text.startswith(rival, at))
            rest = other[at:].lstrip()
            fits = rest.startswith(rival.lstrip()) or rival.lstrip().startswith(rest) or _UNREADABLE.search(rival)
            if reaches and fits:
                return True
        if (at := at + len(token)) > parts:
            break
    return False
