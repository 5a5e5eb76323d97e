"""Requests that stop at each of several offsets in a row, so that some stop inside an accepted run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from specparity.engine.requests import Output, Request, Tokens
from specparity.engine.scenario import Scenario, Wait
from specparity.harness.core.features import Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.workloads.builder import Builder

OFFSETS = range(1, 8)


def unstopped(make: Builder) -> Scenario:
    """Requests without stops. `workloads.stopping` places stops in their outputs."""
    return make.scenario(make.requests("free", (*make.prompts.repetitive, *make.prompts.odd), 0.6))


def _length(make: Builder, request: Request, tokens: Tokens) -> Iterator[Request]:
    yield from (replace(request, max_new_tokens=count) for count in OFFSETS)


def _stop_token(make: Builder, request: Request, tokens: Tokens) -> Iterator[Request]:
    yield from (replace(request, stop_tokens=(token,)) for token in dict.fromkeys(tokens[: len(OFFSETS)]))


def _stop_string(make: Builder, request: Request, tokens: Tokens) -> Iterator[Request]:
    """Stop strings that straddle two tokens or lie within one. Long ones would widen an engine's search window."""
    for count in OFFSETS[: len(tokens) - 1]:
        start = len(make.decode(tokens[:count]))
        if stop := make.decode(tokens[: count + 1])[max(0, start - count % 2) :][: 2 + count % 3 // 2].strip("\ufffd"):
            yield replace(request, stop_strings=("\0", stop))


def _eos(make: Builder, request: Request, tokens: Tokens) -> Iterator[Request]:
    """Requests whose prompts take in the output's start, so that the EOS comes one to five tokens in."""
    if tokens and tokens[-1] in make.info.eos_tokens:
        yield from (replace(request, prompt=request.prompt + tokens[:-count]) for count in OFFSETS[:5][: len(tokens)])


KINDS: dict[str, Callable[[Builder, Request, Tokens], Iterator[Request]]] = {
    "length": _length,
    "token": _stop_token,
    "string": _stop_string,
    "eos": _eos,
}


def stopping(make: Builder, kind: str, outputs: Mapping[str, Output]) -> Scenario:
    """Requests with a stop of this kind at each of the first offsets of `outputs`, which are those of `unstopped`."""
    groups = (list(KINDS[kind](make, request, outputs[request.id].tokens)) for request in unstopped(make).requests)
    # All of a group's requests stop at the same EOS, which the drafter may miss, so that kind needs more groups.
    wanted = len(make.prompts.repetitive) // (1 if kind == "eos" else 3)
    # Without the oracle the drafter is unknown, and only the repetitive prompts, which come first, are sure to suit it.
    known = Feature.ORACLE in make.info.features
    longest = sorted(groups, key=len if known else bool, reverse=True)[: max(1, wanted)]
    if not any(longest) and not make.prompts.revealing:  # The bundled prompts are chosen to have such places.
        raise Unsupported(f"no output of the baseline has a place for a stop of the kind {kind!r}")
    requests = (request for group in longest for request in group)
    return make.scenario(
        replace(request, id=f"{kind}{n}", logprobs=make.logprobs) for n, request in enumerate(requests)
    )


def extended(make: Builder, scenario: Scenario, outputs: Mapping[str, Output]) -> Scenario:
    """The scenario, and then requests that continue its outputs with other tokens than the model would."""
    turn = make.prompts.short[0][:3]
    later = [
        make.request(f"after-{request.id}", request.prompt + outputs[request.id].tokens + turn, max_new_tokens=3)
        for request in scenario.requests[: len(make.prompts.repetitive) + 1]
    ]
    return Scenario((*scenario.events, Wait(), *Scenario.together(*later).events))
