"""Every returned logprob is the reference's."""

from dataclasses import replace

from specparity.harness import Evidence, Sampling, Wait, each, pairs


@pairs(topk=[1, 4], graphs=[False, True], overlap=[False, True], drafter=["eagle", "draft_model"])
def test_logprobs(run, require, settings, workloads):
    prompts = (*workloads.prompts.repetitive[:2], *workloads.some(2))
    wanted = (3, 0, None, 1)
    requests = [workloads.request(f"r{n}", one, 0.5, logprobs=wanted[n]) for n, one in enumerate(prompts)]
    run(settings, workloads.scenario(requests))
    require(Evidence.LOGPROBS)


@each(topk=[1, 4], overlap=[False, True])
def test_logprobs_are_the_models_own(run, require, settings, workloads):
    """Temperature and penalties choose the token, and leave its logprob as it is."""
    samplings = (Sampling(0.7, top_k=10, seed=1), Sampling(repetition_penalty=1.5), Sampling())
    prompt = workloads.prompts.repetitive[0]
    run(
        settings,
        workloads.scenario(
            workloads.request(f"r{n}", prompt, 0.5, sampling=one, logprobs=2) for n, one in enumerate(samplings)
        ),
    )
    require(Evidence.LOGPROBS)


@pairs(
    drafter=["eagle", "mtp"],
    chunk_size=[None, 11],
    graphs=[False, True],
    overlap=[False, True],
    topk=[1, 4],
    target=["dense", "hybrid"],
)
def test_prompt_logprobs(run, require, settings, workloads):
    """Also of a prompt that is cached, and beside a request that asks for none."""
    document, brief = workloads.prompts.long[0], workloads.prompts.repetitive[0]
    scored = workloads.requests("scored", (brief, document, document[:1]), 0.2, prompt_logprobs=True)
    first = workloads.request("first", document, 0.2)
    run(settings, workloads.scenario(first, scored[0], Wait(4), scored[1:]))
    require(Evidence.PROMPT_LOGPROBS)


@each(overlap=[False, True])
def test_prompt_logprobs_in_a_crowd(run, require, settings, workloads):
    """Later chunks of several prompts share a step, and a preempted request reads its prompt again."""
    prompts = (workloads.prompts.long[0][start:][: 13 + start] for start in range(4))
    scored = workloads.requests("r", prompts, max_new_tokens=20, prompt_logprobs=True, logprobs=1, ignore_eos=True)
    run(replace(settings, chunk_size=5, max_total_tokens=104, prefix_cache=False), workloads.scenario(scored))
    require(Evidence.PROMPT_LOGPROBS, Evidence.PREEMPTIONS)
