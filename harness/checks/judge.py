"""Holding a run to every check, and naming the first place where it went wrong."""

import math
from itertools import chain

from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.checks.model import caches, drafts, graphs, passes, states
from specparity.harness.checks.numbers import first_difference
from specparity.harness.checks.outputs import endings, logprobs, tokens
from specparity.harness.checks.outputs.acceptance import acceptance_is_the_oracles, own_drafts_are_accepted
from specparity.harness.checks.policy import batches, pages, ranks, replays, reuse
from specparity.harness.checks.policy.ranks import count_collectives, each_replica
from specparity.harness.checks.subject import Subject
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.protocol import Observation, Run
from specparity.harness.core.verdicts import EngineError, Failure, Finding, NotExercised, Phase, Unsupported

_DEEP = 4
_OF_THE_DRAFTER = ("the draft tree is", "the draft cache's KV is")
"""Findings of a probe that, like wrong counts, cost only acceptance."""

ON_THE_TRACE = {
    graphs.graphs_fit_their_batches: {Observation.GRAPHS},
    replays.replays_are_as_dispatched: {Observation.SCHEDULE},
    batches.steps_keep_their_limits: {Observation.SCHEDULE},
    batches.every_pass_is_shown: {Observation.SCHEDULE},
    batches.warm_up_covers_every_batch: {Observation.SCHEDULE},
    batches.every_request_advances: {Observation.SCHEDULE},
    ranks.devices_match_their_host: {Observation.SCHEDULE},
    pages.pages_have_one_owner: {Observation.SCHEDULE},
    pages.pressure_evicts_no_more_than_it_needs: {Observation.SCHEDULE},
    reuse.reuse_is_exact: {Observation.SCHEDULE},
    drafts.trees_match: {Observation.TREES},
    passes.passes_match: {Observation.TREES},
    states.states_match: {Observation.TREES},
    passes.acceptance_is_reported: {Observation.SCHEDULE},
    endings.outputs_are_whole: {Observation.SCHEDULE},
    caches.caches_match: {Observation.KV},
}
"""Each check with the observations that it needs, in the order in which they run."""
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
"""The checks of accepted counts. They run last, because the counts of a wrong output say little."""


def _step(finding: Finding) -> float:
    return math.inf if finding.step is None else finding.step


def _order(finding: Finding) -> tuple[float, int, bool]:
    """A tree's first level comes from the draft-extend pass of the step before, so it precedes the deeper ones."""
    first_level = finding.phase is Phase.DRAFT_EXTEND and finding.claim == drafts.WRONG_TREE
    return _step(finding), list(Phase).index(Phase.DRAFT if first_level else finding.phase), not first_level


def _refuse_nonsense(subject: Subject, played: Run) -> None:
    vocab_size = subject.driver.describe().vocab_size or math.inf
    for request in played.scenario.requests:
        if request.id not in played.outputs:
            raise EngineError(f"request {request.id} got no answer")
        if stray := [token for token in played.outputs[request.id].tokens if not 0 <= token < vocab_size]:
            raise EngineError(f"request {request.id} got token {stray[0]}, which is outside the vocabulary")


def _findings(run: JudgedRun) -> list[Finding]:
    """The earliest first. Within a step the trace's finding leads: a wrong output is only its symptom."""
    observed = run.played.observed
    for replica in each_replica(run) if observed and run.oracle else ():
        if replica.trace:
            count_collectives(replica)
        for check in (check for check, needed in ON_THE_TRACE.items() if needed <= observed):
            replica.findings += list(check(replica))
    symptoms = [finding for check in ON_THE_OUTPUTS for finding in check(run)]
    return sorted((*sorted(run.findings, key=_order), *sorted(symptoms, key=_order)), key=_step)


def _refuse_to_guess_routing(run: JudgedRun, finding: Finding) -> None:
    """Makes a finding `unsupported` if a near-tie in a router came before it. Only a trace shows the choice."""
    if run.trace or run.oracle is None or run.tolerance.exact or not run.oracle.target.decoder.arch.routing_width:
        return
    # A token follows from the positions before it, while a probe's logits and KV include their own.
    end = None if finding.position is None else finding.position + (finding in run.findings)
    for story in run.stories.values():
        if finding.request in (None, story.request.id):
            margins = run.oracle.read(story.tokens, story.adapter).routing_margin[:end]
            if (margins < run.tolerance.logprob).any():
                raise Unsupported("a near-tie in the model's routing can explain the difference; it takes a trace")


def _count_outputs(run: JudgedRun) -> None:
    for story in run.stories.values():
        run.evidence[Evidence.CACHE_HITS] += bool(story.output.cached_tokens)
        if acceptance := story.output.acceptance:
            run.evidence[Evidence.ACCEPTED_DRAFTS] += acceptance.accepted
            deep = (steps for drafts, steps in (acceptance.steps_by_count or {}).items() if drafts >= _DEEP)
            run.evidence[Evidence.DEEP_RUNS] += sum(deep)
            run.evidence[Evidence.REJECTED_DRAFTS] += (acceptance.drafted or acceptance.accepted) - acceptance.accepted
            run.evidence[Evidence.SAMPLED_DRAFTS_ACCEPTED] += acceptance.accepted * (not story.request.sampling.greedy)


def _count_adapter_effects(run: JudgedRun) -> None:
    """Evidence that the adapters matter: a prompt whose output differs from the base model's in the same run."""
    base = {story.request.prompt: story.output.tokens for story in run.stories.values() if not story.adapter}
    for story in run.stories.values():
        if story.adapter and (plain := base.get(story.request.prompt)):
            changed = first_difference(plain, story.output.tokens) < min(len(plain), len(story.output.tokens))
            run.evidence[Evidence.ADAPTER_CHANGED_OUTPUT] += changed


def judge(subject: Subject, played: Run, patient: bool = False) -> JudgedRun:
    """Raises `Failure` with the earliest finding: by step, then by phase within the step.

    If `patient`, a finding about drafting alone is left in the run's `wrong_counts`.
    """
    _refuse_nonsense(subject, played)
    run = JudgedRun(subject, played)
    of_counts = (finding for check in ON_THE_COUNTS for finding in check(run))
    findings = _findings(run)
    fatal = [one for one in findings if run.trace or not patient or not one.claim.startswith(_OF_THE_DRAFTER)]
    if finding := next(chain(fatal, findings, of_counts), None):
        _refuse_to_guess_routing(run, finding)
        if fatal or not patient:
            raise Failure(finding)
        run.wrong_counts = finding
    if run.misfit:  # Only now, so that a trace of another shape hides no wrong token.
        raise NotExercised(run.misfit)
    _count_outputs(run)
    run.evidence.update(played.counters)
    _count_adapter_effects(run)
    return run
