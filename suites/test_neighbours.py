"""A request gets what it asked for, whatever its neighbours ask for and however often it is preempted."""

from dataclasses import replace

from specparity.harness import Evidence, Sampling, Wait, assert_same_tokens, each

SAMPLINGS = (
    Sampling(0.3, seed=1),
    Sampling(frequency_penalty=1.0, presence_penalty=-1.0),
    Sampling(3.0, top_k=20, seed=2),
    Sampling(1.0, top_k=2, repetition_penalty=1.6, seed=3),
    Sampling(1.5, top_p=0.4, frequency_penalty=-2.0, seed=4),
    Sampling(presence_penalty=-3.0),
    Sampling(0.7, top_k=3, top_p=0.8, presence_penalty=3.0, seed=5),
    Sampling(repetition_penalty=0.6, frequency_penalty=3.0),
)


def medley(workloads):
    """Options come round with different periods, so that each meets the others."""
    adapters, stops = (None, *workloads.info.adapters[:2]), tuple(range(5, 256, 20))
    for n, (prompt, sampling) in enumerate(zip(workloads.some(len(SAMPLINGS)), SAMPLINGS, strict=True)):
        yield workloads.request(
            f"r{n}",
            prompt,
            0.7,
            sampling=sampling,
            ignore_eos=True,
            adapter=adapters[n % len(adapters)],
            logprobs=(None, 2, 0, 1)[n % 4],
            constraint=workloads.grammar(1) if n % 5 in (1, 2) else None,
            stop_tokens=stops if n < 3 else (),
        )


@each(topk=[4, 1], overlap=[False, True], graphs=[False, True], max_total_tokens=[96, None])
def test_a_batch_equals_its_requests_alone(run, baseline, require, settings, workloads):
    together = run(settings, workloads.scenario(medley(workloads)))
    alone = workloads.scenario(*((request, Wait()) for request in medley(workloads)))
    assert_same_tokens(together, baseline(replace(settings.as_bare(), max_num_seqs=1), alone))
    require(Evidence.SAMPLED, Evidence.PENALTY_CHANGED_TOKEN, Evidence.CONSTRAINT_CHANGED_TOKEN)
    if settings.max_total_tokens:
        require(Evidence.PREEMPTIONS)
