"""An output ends at its first stop, for the reason given, and its text is that of its tokens."""

from collections.abc import Iterator

from specparity.engine.requests import FinishReason
from specparity.engine.scenario import Abort
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase


def _room(run: JudgedRun, story: RequestStory) -> int:
    request, longest = story.request, run.settings.max_model_len
    return request.max_new_tokens if longest is None else min(request.max_new_tokens, longest - len(request.prompt))


def _first_end(run: JudgedRun, story: RequestStory) -> tuple[int, FinishReason] | None:
    request, tokens, room = story.request, story.output.tokens, _room(run, story)
    stop_tokens = {*request.stop_tokens, *(() if request.ignore_eos else run.info.eos_tokens)}
    for count, token in enumerate(tokens, 1):
        text = run.subject.decode(tokens[:count]) if request.stop_strings else ""
        if token in stop_tokens or any(stop in text for stop in request.stop_strings):
            return count, "stop"
        if count == room:
            return count, "length"
    return None


def _ended_after_drafts(story: RequestStory) -> bool:
    """Whether the last step accepted a draft, or any step if none are listed. Servers may show no more than this."""
    counts = story.output.acceptance
    return bool(counts and (counts.per_step[-1] if counts.per_step else counts.accepted))


def outputs_end_at_their_stop(run: JudgedRun) -> Iterator[Finding]:
    aborted = {event.request_id for event in run.played.scenario.events if isinstance(event, Abort)}
    for story in run.stories.values():
        output, end = story.output, _first_end(run, story)
        actual = f"{len(output.tokens)} tokens and the reason {output.finish_reason!r}"
        if (
            output.finish_reason == "abort"
            and story.request.id in aborted
            and (not end or end[0] == len(output.tokens))
        ):
            run.evidence[Evidence.ABORTS] += 1
        elif end is None:
            claim = "an output ended although nothing stopped it"
            yield story.finding_at(Phase.STOP, claim, len(output.tokens) - 1, expected="more tokens", actual=actual)
        elif end != (len(output.tokens), output.finish_reason):
            claim = "an output runs past its stop" if end[0] < len(output.tokens) else "the finish reason is wrong"
            yield story.finding_at(
                Phase.STOP,
                claim,
                end[0] - 1,
                expected=f"{end[0]} tokens and the reason {end[1]!r}",
                actual=actual,
                expected_tokens=output.tokens[: end[0]],
                actual_tokens=output.tokens,
            )
        else:
            run.evidence[Evidence.STOPS_INSIDE_RUNS] += story.ended_inside_a_run
            run.evidence[Evidence.STOPS_AFTER_DRAFTS] += not run.trace and _ended_after_drafts(story)
            run.evidence[Evidence.AT_LENGTH_LIMIT] += end[1] == "length" and end[0] < story.request.max_new_tokens


def texts_match_their_tokens(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        output = story.output
        if output.text is None or output.finish_reason == "abort":
            continue
        text = run.subject.decode(output.tokens)
        text = text[: min((text.index(stop) for stop in story.request.stop_strings if stop in text), default=None)]
        if output.text != text:
            claim, last = "the text is not that of the tokens", len(output.tokens) - 1
            yield story.finding_at(Phase.STOP, claim, last, expected=repr(text), actual=repr(output.text))


def outputs_are_whole(run: JudgedRun) -> Iterator[Finding]:
    """A traced output holds exactly what was asked for, so that no other check passes for lack of data."""
    for story in run.stories.values():
        request, output = story.request, story.output
        for name, wanted in {
            "logprobs": request.logprobs is not None,
            "top_logprobs": request.logprobs is not None,
            "prompt_logprobs": request.prompt_logprobs,
            "acceptance": run.settings.drafter is not None,
        }.items():
            if wanted == (getattr(output, name) is None):
                claim = "an output lacks what was asked for" if wanted else "an output holds what was not asked for"
                yield story.finding(Phase.STOP, claim, actual=f"{name}={getattr(output, name)}")
