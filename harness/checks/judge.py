"""Holding a run to every check, and naming the first place where it went wrong."""

import math

from specparity.harness.checks.judged_run import Inquiry
from specparity.harness.checks.model import caches, drafts, graphs, passes
from specparity.harness.checks.numbers import first_difference
from specparity.harness.checks.outputs import endings, logprobs, tokens
from specparity.harness.checks.outputs.acceptance import acceptance_is_the_oracles, own_drafts_are_accepted
from specparity.harness.checks.policy import batches, pages, reuse
from specparity.harness.checks.policy.batches import every_request_advances
from specparity.harness.checks.policy.ranks import count_meetings, devices_match_their_host, each_replica
from specparity.harness.checks.subject import Subject
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import EngineError, Failure, Finding, Phase, Unsupported

_DEEP = 4

ON_THE_TRACE = (
    graphs.graphs_fit_their_batches,
    batches.steps_keep_their_limits,
    batches.every_pass_is_shown,
    batches.warm_up_covers_every_batch,
    every_request_advances,
    devices_match_their_host,
    pages.pages_have_one_owner,
    pages.pressure_evicts_no_more_than_it_needs,
    reuse.reuse_is_exact,
    drafts.trees_match,
    passes.passes_match,
    passes.acceptance_is_reported,
    endings.outputs_are_whole,
    caches.caches_match,
)
ON_THE_OUTPUTS = (
    tokens.constraints_hold,
    tokens.greedy_tokens_are_best,
    tokens.sampled_tokens_are_possible,
    tokens.samples_are_independent,
    endings.outputs_end_at_their_stop,
    endings.texts_match_their_tokens,
    logprobs.logprobs_match,
    logprobs.prompt_logprobs_match,
)


ON_THE_COUNTS = (own_drafts_are_accepted, acceptance_is_the_oracles)
"""These follow the others, because the counts of a wrong output say little."""


def _step(finding: Finding) -> float:
    return math.inf if finding.step is None else finding.step


def _order(finding: Finding) -> tuple[float, int]:
    return _step(finding), list(Phase).index(finding.phase)


def _refuse_nonsense(subject: Subject, run: Run) -> None:
    vocab_size = subject.adapter.describe().vocab_size or math.inf
    for request in run.scenario.requests:
        if request.id not in run.outputs:
            raise EngineError(f"request {request.id} got no answer")
        if stray := [token for token in run.outputs[request.id].tokens if not 0 <= token < vocab_size]:
            raise EngineError(f"request {request.id} got token {stray[0]}, which is outside the vocabulary")


def _earliest(inquiry: Inquiry) -> Finding | None:
    """Within a step the trace's finding goes first: a wrong output is only the symptom of what it shows."""
    for replica in each_replica(inquiry) if inquiry.trace and inquiry.oracle else ():
        count_meetings(replica)
        for check in ON_THE_TRACE:
            replica.findings += list(check(replica))
    symptoms = [finding for check in ON_THE_OUTPUTS for finding in check(inquiry)]
    return min((*sorted(inquiry.findings, key=_order), *sorted(symptoms, key=_order)), key=_step, default=None)


def _refuse_to_guess_routing(inquiry: Inquiry, finding: Finding) -> None:
    """After a near-tie in a router, either choice is right, and only a trace says which one the engine took."""
    if inquiry.trace or inquiry.oracle is None or inquiry.tolerance.exact:
        return
    for story in inquiry.stories.values():
        if finding.request in (None, story.request.id):
            margins = inquiry.oracle.read(story.tokens, story.adapter).routing_margin[: finding.position]
            if (margins < inquiry.tolerance.logprob).any():
                raise Unsupported("a near-tie in the model's routing can explain the difference; it takes a trace")


def _count_outputs(inquiry: Inquiry) -> None:
    for story in inquiry.stories.values():
        inquiry.evidence[Evidence.CACHE_HITS] += bool(story.output.cached_tokens)
        if acceptance := story.output.acceptance:
            inquiry.evidence[Evidence.ACCEPTED_DRAFTS] += acceptance.accepted
            deep = (steps for drafts, steps in (acceptance.steps_by_count or {}).items() if drafts >= _DEEP)
            inquiry.evidence[Evidence.DEEP_RUNS] += sum(deep)
            inquiry.evidence[Evidence.REJECTED_DRAFTS] += (
                acceptance.drafted or acceptance.accepted
            ) - acceptance.accepted
            inquiry.evidence[Evidence.SAMPLED_DRAFTS_ACCEPTED] += acceptance.accepted * (
                not story.request.sampling.greedy
            )


def _count_adapter_effects(inquiry: Inquiry) -> None:
    """Evidence that the adapters matter: a prompt whose output differs from the base model's in the same run."""
    base = {story.request.prompt: story.output.tokens for story in inquiry.stories.values() if not story.adapter}
    for story in inquiry.stories.values():
        if story.adapter and (plain := base.get(story.request.prompt)):
            changed = first_difference(plain, story.output.tokens) < min(len(plain), len(story.output.tokens))
            inquiry.evidence[Evidence.ADAPTER_CHANGED_OUTPUT] += changed


def judge(subject: Subject, run: Run, patient: bool = False) -> Inquiry:
    """Raises `Failure` with the earliest finding: by step, then by phase within the step.

    If `patient`, a finding about the counts alone is left in the inquiry's `wrong_counts`.
    """
    _refuse_nonsense(subject, run)
    inquiry = Inquiry(subject, run)
    of_counts = (finding for check in ON_THE_COUNTS for finding in check(inquiry))
    earliest = _earliest(inquiry)
    if finding := earliest or next(of_counts, None):
        _refuse_to_guess_routing(inquiry, finding)
        if earliest or not patient:
            raise Failure(finding)
        inquiry.wrong_counts = finding
    _count_outputs(inquiry)
    inquiry.evidence.update(run.signs)
    _count_adapter_effects(inquiry)
    return inquiry
