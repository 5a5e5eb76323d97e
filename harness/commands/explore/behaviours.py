"""Coverage for `explore`: a history, such as "resumed with a hit", combined with up to two features, such as graphs.

A bug that needs three features and a history is met only by a scenario that reaches its combination.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise, takewhile

from specparity.engine.settings import Settings
from specparity.engine.trace import DummyPass
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.commands.explore.settings import block_size
from specparity.harness.core.evidence import Evidence

Behaviours = frozenset[str]
Combination = tuple[str, ...]

HISTORIES = (
    "decoded",
    "joined a running batch",
    "outlived an abort",
    "stopped inside an accepted run",
    "reached the length limit",
    "resumed",
    "resumed with a hit",
    "read its output again in chunks",
    "read a chunk that the budget cut",
    "had a step without drafts after one with",
    "missed after a request too short to cache",
    "hit",
    "hit an earlier output",
    "hit what a resumed request wrote",
    "hit what an aborted request wrote",
    "hit what a cut chunk wrote",
    "hit an output that stopped inside a run",
    "hit after its replica idled",
)
_HEADS = ("eagle", "eagle3", "mtp")


def of_settings(settings: Settings) -> Behaviours:
    switches = {
        "a head that reads hidden states": settings.drafter in _HEADS,
        "a tree": settings.topk > 1,
        "pages": settings.page_size > 1,
        "a token budget": settings.max_num_batched_tokens,
        "a late commit": settings.commit_policy != "all_reusable",
        **{name: getattr(settings, name) for name in ("graphs", "overlap", "rank_noise")},
        **{name: getattr(settings, name) > 1 for name in ("tp", "pp", "dp")},
        **{f"another {name}": True for name, _ in settings.draft_config},
    }
    return frozenset({f"drafter={settings.drafter}", f"target={settings.target}", *filter(switches.get, switches)})


def _sources(run: JudgedRun, story: RequestStory) -> Iterator[RequestStory]:
    """The earlier requests that can have written the last token of this one's hit."""
    hit = story.output.cached_tokens or 0
    for other in takewhile(lambda other: other is not story, run.stories.values()):
        if hit and other.adapter == story.adapter and other.tokens[:hit] == story.tokens[:hit]:
            yield other


def _was_resumed(run: JudgedRun, story: RequestStory) -> bool:
    """Whether the request was preempted. Without a trace, any request of a run with a preemption may have been."""
    return len(story.admissions) > 1 if run.trace else bool(run.evidence[Evidence.PREEMPTIONS])


def _was_cut(run: JudgedRun, story: RequestStory) -> bool:
    """Whether a prefill chunk ended early because other requests took part of the step's token budget."""
    chunks = (chunk for admission in story.admissions for chunk in admission.prefills[:-1])
    return any(chunk.end - chunk.start < (run.settings.chunk_size or 0) for chunk in chunks)


def _came_after_a_short_one(run: JudgedRun, story: RequestStory) -> bool:
    """Whether a request of at most one block had ended before this one was admitted."""
    if not story.admissions:
        return False
    short = (one for one in run.stories.values() if one.admissions and len(one.tokens) <= block_size(run.settings))
    return any((end := one.admissions[-1].released) and end.step < story.admissions[0].admitted.step for one in short)


def _of_request(run: JudgedRun, story: RequestStory) -> Behaviours:
    request, output, sources = story.request, story.output, list(_sources(run, story))
    steps, prompt = [event.step for event in story.decodes], len(request.prompt)
    counts = output.acceptance and output.acceptance.steps_by_count
    ends = (other.admissions[-1].released for other in run.stories.values() if other.admissions)
    idle = [event.step for event in run.trace.of(DummyPass)] if run.trace else []
    seen = {
        "decoded": len(output.tokens) > 1,
        "joined a running batch": steps
        and any(one.decodes[0].step < steps[0] <= one.decodes[-1].step for one in run.stories.values() if one.decodes),
        "outlived an abort": steps
        and any(end and end.reason == "aborted" and steps[0] <= end.step < steps[-1] for end in ends),
        "stopped inside an accepted run": story.ended_inside_a_run and output.finish_reason == "stop",
        "reached the length limit": len(story.tokens) == run.settings.max_model_len
        and len(output.tokens) < request.max_new_tokens,
        "resumed": _was_resumed(run, story),
        "resumed with a hit": any(admission.admitted.hit for admission in story.admissions[1:]),
        "read its output again in chunks": any(
            prompt <= chunk.end for admission in story.admissions[1:] for chunk in admission.prefills[:-1]
        ),
        "read a chunk that the budget cut": _was_cut(run, story),
        "had a step without drafts after one with": any(
            len(before.tokens) > 1 and len(after.tree.paths) == 1 for before, after in pairwise(story.decodes)
        ),
        "missed after a request too short to cache": run.settings.prefix_cache
        and not output.cached_tokens
        and _came_after_a_short_one(run, story),
        "hit": sources,
        "hit an earlier output": sources
        and all(len(one.request.prompt) < (output.cached_tokens or 0) for one in sources),
        "hit what a resumed request wrote": any(_was_resumed(run, one) for one in sources),
        "hit what an aborted request wrote": any(one.output.finish_reason == "abort" for one in sources),
        "hit what a cut chunk wrote": any(_was_cut(run, one) for one in sources),
        "hit an output that stopped inside a run": any(
            one.ended_inside_a_run and len(one.request.prompt) < (output.cached_tokens or 0) for one in sources
        ),
        "hit after its replica idled": any(
            one.admissions[-1].released and one.admissions[-1].released.step < step < story.admissions[0].admitted.step
            for one in sources
            for step in idle
            if one.admissions and story.admissions
        ),
        "chunks": prompt - (output.cached_tokens or 0) > (run.settings.chunk_size or prompt),
        "a deep run": counts and max(counts) >= 3,
        "an adapter": story.adapter,
        "a constraint": request.constraint,
        "sampling": not request.sampling.greedy,
        "a penalty": request.sampling.penalized,
        "logprobs": request.logprobs is not None or request.prompt_logprobs,
    }
    return frozenset(filter(seen.get, seen))


def of_requests(run: JudgedRun) -> list[Behaviours]:
    """Each request's behaviours. Replicas are read apart, since each counts its own steps."""
    replicas = [JudgedRun(run.subject, replica) for replica in run.played.replicas] or [run]
    return [_of_request(replica, story) for replica in replicas for story in replica.stories.values()]


def combined(settings: Settings, requests: Iterable[Behaviours]) -> set[Combination]:
    """Each history alone, with one feature and with two."""
    around = of_settings(settings)
    return {
        (history, *features)
        for seen in requests
        for history in seen.intersection(HISTORIES)
        for count in range(3)
        for features in combinations(sorted(around | seen.difference(HISTORIES)), count)
    }
