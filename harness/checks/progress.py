"""A step that decodes takes every request that can use it, and none that is sure to have ended."""

from collections.abc import Iterator
from dataclasses import dataclass

from specparity.engine.trace import Admitted, Decoded, Launched, Released
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.verdicts import Finding, Phase


@dataclass
class _Running:
    prefill_end: int
    missing: int
    """Tokens up to its limit, less one for each step in flight."""
    emits: bool
    """Its prefill gives a token, as that of a resumed request does not."""
    decoding: bool = False


def _launch(event: Launched, running: dict[str, _Running]) -> Iterator[Finding]:
    ready = {request for request, one in running.items() if one.decoding and one.missing > 0}
    if event.decodes and (starved := ready.difference(event.decodes)):
        yield Finding(Phase.ACCOUNTING, "a step leaves out a request that could decode", min(starved), event.step)
    for request in running.keys() & event.decodes:
        if running[request].missing <= 0:
            yield Finding(Phase.ACCOUNTING, "a step is spent on a request that is at its limit", request, event.step)
        running[request].missing -= 1
    for request, _, end in event.prefills:
        if (one := running.get(request)) and end == one.prefill_end:
            one.decoding = True
            one.missing -= one.emits


def every_request_advances(inquiry: Inquiry) -> Iterator[Finding]:
    assert inquiry.trace is not None and inquiry.settings.max_model_len
    running: dict[str, _Running] = {}
    for event in inquiry.trace.events:
        match event:
            case Admitted():
                story = inquiry.stories[event.request]
                prompt = len(story.request.prompt)
                limit = min(prompt + story.request.max_new_tokens, inquiry.settings.max_model_len)
                end = story.prefill_end(event.known)
                running[event.request] = _Running(end, limit - event.known, emits=event.known == prompt)
            case Launched():
                yield from _launch(event, running)
            case Decoded() if event.request in running:
                running[event.request].missing -= len(event.tokens) - 1
            case Released():
                running.pop(event.request, None)
