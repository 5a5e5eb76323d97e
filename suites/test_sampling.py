"""Under speculation, samples still follow the target's distribution."""

import math
from dataclasses import replace

from specparity.harness import (
    Evidence,
    Feature,
    Sampling,
    Wait,
    assert_exact_distribution,
    assert_follows_distribution,
    assert_same_tokens,
    each,
    pairs,
)


@each(topk=[4, 1], drafter=["eagle", "draft_model"])
def test_verifier_is_exact(run, require, settings, workloads):
    """By enumerating the draws behind the second to the fourth token. After this prompt a second branch goes deep."""
    request = workloads.request("probe", workloads.some(4)[3], sampling=Sampling(1.5, seed=0))
    assert_exact_distribution(lambda scenario: run(replace(settings, max_num_seqs=64), scenario), request, positions=3)
    require(Evidence.SAMPLED_DRAFTS_ACCEPTED)


@each(topk=[1, 4])
def test_extreme_draws_pick_possible_tokens(run, require, settings, workloads):
    ends = (0.0, math.nextafter(1.0, 0.0))
    samplings = [Sampling(1.0, top_k=k, seed=0, draws=((u, v),) * 12) for k in (1, 3) for u in ends for v in ends]
    prompts = zip(workloads.some(len(samplings)), samplings, strict=True)
    run(
        settings, workloads.scenario(workloads.request(f"r{n}", p, 0.3, sampling=s) for n, (p, s) in enumerate(prompts))
    )
    require(Evidence.SAMPLED, Evidence.REJECTED_DRAFTS)


@each(temperature=[1.0, 2.0], topk=[1, 4], drafter=["eagle", "draft_model"], overlap=[False, True])
def test_samples_follow_the_target(run, require, settings, workloads, temperature):
    """Greedy requests share the batch. docs/methods.md gives the false-alarm rate and the smallest bias seen."""
    prompts = workloads.prompts.repetitive
    seeds = [n if Feature.SEED in workloads.info.features else None for n in range(10 * len(prompts))]
    samplings = [Sampling(temperature, top_k=20, top_p=(1.0, 0.9)[n % 2], seed=seed) for n, seed in enumerate(seeds)]
    sampled = [
        workloads.request(f"s{n}", prompts[n % len(prompts)], 0.6, sampling=one) for n, one in enumerate(samplings)
    ]
    greedy = workloads.requests("greedy", prompts[:2], 0.6)
    assert_follows_distribution(run(replace(settings, max_num_seqs=32), workloads.scenario(greedy, sampled)))
    require(Evidence.SAMPLED_DRAFTS_ACCEPTED)


@each(
    topk=[1, 4],
    drafter=["eagle", "mtp", "ngram"],
    graphs=[False, True],
    overlap=[False, True],
    target=["dense", "hybrid"],
)
def test_seeded_requests_repeat(run, baseline, needs, require, settings, workloads):
    """Whatever their batch, and whatever the settings that do not change the drafts."""
    needs(Feature.SEED)
    prompts = workloads.prompts.repetitive[:2] * 2
    requests = [
        workloads.request(f"r{n}", one, 0.4, sampling=Sampling(1.0, top_k=20, seed=n)) for n, one in enumerate(prompts)
    ]
    staggered = run(settings, workloads.scenario(requests[:1:-1], Wait(2), requests[1::-1]))
    assert_same_tokens(staggered, baseline(settings.as_bare(), workloads.scenario(requests)))
    require(Evidence.SAMPLED)


@each(topk=[4])
def test_a_seed_decides_the_sample(run, require, settings, workloads):
    """The same run twice, one request at a time, of which even an engine with noise must repeat some."""
    hot = [Sampling(2.0, top_k=20, seed=seed) for seed in range(24)]
    requests = [workloads.request(f"r{one.seed}", workloads.prompts.short[0], 0.2, sampling=one) for one in hot]
    greedy = workloads.request("greedy", workloads.prompts.repetitive[0], 0.4)
    scenario = workloads.scenario(*((request, Wait()) for request in requests), greedy)
    assert_same_tokens(run(settings, scenario), run(settings, scenario))
    require(Evidence.SAMPLED)


@each(topk=[1, 4])
def test_unseeded_requests_differ(run, require, settings, workloads):
    """One at a time, so that each takes the place of the last. A greedy request gives the evidence of drafting."""
    hottest = 3.0 if Feature.TRACE in workloads.info.features else 2.0  # OpenAI's limit, which vLLM keeps
    prompt, hot = workloads.prompts.short[0], Sampling(hottest, top_k=20)
    requests = workloads.requests("r", [prompt] * 3, max_new_tokens=16, sampling=hot, ignore_eos=True)
    greedy = workloads.request("greedy", workloads.prompts.repetitive[0], 0.4)
    run(settings, workloads.scenario(*((request, Wait()) for request in requests), greedy))
    require(Evidence.SAMPLED)


@pairs(penalty=["repetition", "frequency", "presence"], topk=[1, 4], drafter=["eagle", "draft_model"])
def test_penalties_count_accepted_drafts(run, baseline, require, settings, workloads, penalty):
    """A penalty that rewards repeats makes tokens recur within one accepted run."""
    values = (1.6, 0.7) if penalty == "repetition" else (1.5, -1.5)
    prompts = workloads.swayable
    scenario = workloads.scenario(
        workloads.request("free", prompts[0], 0.3),
        *(
            workloads.requests(f"{value}:", prompts, 0.7, sampling=Sampling(**{f"{penalty}_penalty": value}))
            for value in values
        ),
    )
    assert_same_tokens(run(settings, scenario), baseline(settings.as_plain(), scenario))
    require(Evidence.PENALTY_CHANGED_TOKEN)
