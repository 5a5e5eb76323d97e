"""What requests leave behind shows later: damage to a cache in the next hit, and a leak in what the pool can hold."""

from dataclasses import replace

from specparity.harness import (
    Evidence,
    Feature,
    Sampling,
    Wait,
    assert_hits_are_whole,
    assert_pool_is_whole,
    each,
    listed,
)


@listed(
    {"topk": 4, "graphs": True, "overlap": True},
    {"drafter": "draft_model", "graphs": True, "page_size": 4},
    {"target": "hybrid", "drafter": "mtp", "overlap": True, "page_size": 4},
    {"dp": 2, "topk": 4},
    full=[{"drafter": "dflash", "graphs": True}, {"drafter": "pard", "chunk_size": 3}, {"pp": 2}, {"tp": 2}],
)
def test_later_turns_hit_what_steps_wrote(run, baseline, needs, require, settings, workloads):
    """A batch drains, so that rows turn to padding and replicas idle. Then each request comes back several times."""
    needs(Feature.PREFIX_CACHE, Feature.ORACLE)
    first = workloads["draining"]
    scenario = workloads.revisited(first, baseline(settings.as_plain(), first).outputs)
    plain = replace(settings.as_plain(), prefix_cache=True, page_size=settings.page_size)
    assert_hits_are_whole(run(settings, scenario), baseline(plain, scenario))
    require(Evidence.CACHE_HITS)


@listed({"target": "hybrid", "drafter": "mtp"}, {"page_size": 4, "overlap": True})
def test_later_turns_hit_what_cut_chunks_wrote(run, baseline, needs, require, settings, workloads):
    """Prompts share each step's token budget, so their chunks end anywhere in a block. Then each is extended."""
    needs(Feature.PREFIX_CACHE, Feature.ORACLE, Feature.LOGPROBS)
    prompts = [(prompt * 12)[: 17 + 3 * n] for n, prompt in enumerate(workloads.revealing[:6])]
    first = workloads.requests("r", prompts, max_new_tokens=4, ignore_eos=True)
    later = workloads.requests("after", (prompt + prompt[:2] for prompt in prompts), max_new_tokens=6, logprobs=1)
    scenario = workloads.scenario(first, Wait(), later)
    plain = replace(settings.as_plain(), prefix_cache=True, page_size=settings.page_size)
    for budget in (21, 26, 31):
        shared = replace(settings, chunk_size=16, max_num_seqs=3, max_num_batched_tokens=budget, max_total_tokens=1024)
        assert_hits_are_whole(run(shared, scenario), baseline(plain, scenario))
    require(Evidence.CACHE_HITS)


@listed(
    {"chunk_size": 2},
    {"drafter": "draft_model", "topk": 4, "overlap": True},
    full=[{"drafter": "mtp", "target": "hybrid", "chunk_size": 5, "graphs": True}],
)
def test_resumed_requests_draft_as_before(run, needs, require, settings, workloads):
    """With no prefix cache, each reads all its tokens again. A sampled token is often not the target's prediction."""
    needs(Feature.ORACLE)
    seeded = Feature.SEED in workloads.info.features
    samplings = (Sampling(1.5 * (n % 3 > 0), top_k=20, seed=n if seeded else None) for n in range(8))
    requests = [
        workloads.request(f"r{n}", prompt[:3], sampling=sampling, ignore_eos=True)
        for n, (prompt, sampling) in enumerate(zip(workloads.revealing, samplings, strict=True))
    ]
    run(replace(settings, max_total_tokens=128, prefix_cache=False), workloads.scenario(requests))
    require(Evidence.PREEMPTIONS)


@each(overlap=[False, True], page_size=[16, 4], topk=[1, 4])
def test_the_pool_holds_what_it_held(run, needs, settings, workloads):
    """After requests that end in every way, one that needs most of the pool is served again.

    An engine may set pages aside for each branch of a tree: SGLang takes 64 tokens for these.
    """
    needs(Feature.ORACLE)
    length = 180 if settings.topk == 1 else 160
    large = workloads.request("large", (workloads.prompts.long[-1] * 8)[:length], 0.4, ignore_eos=True)
    assert_pool_is_whole(lambda one: run(replace(settings, max_total_tokens=256), one), workloads["endings"], large)
