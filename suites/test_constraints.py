"""No forbidden token is committed, and the output is that of constrained plain decoding."""

from dataclasses import replace

from specparity.harness import Evidence, Sampling, assert_same_tokens, each, pairs


def constrained(workloads, share):
    """Grammars that bind at once, after some free tokens and on and off, beside a free request and a sampled one."""
    prompts = workloads.some(6)
    return workloads.scenario(
        *(
            workloads.request(f"r{n}", prompts[n], share, constraint=workloads.grammar(*kind), ignore_eos=True)
            for n, kind in enumerate([(0, False), (1, True), (2, False), (1, True)])
        ),
        workloads.request("free", prompts[4], share),
        workloads.request("sampled", prompts[5], share, constraint=workloads.grammar(), sampling=Sampling(1.0, seed=3)),
    )


@pairs(drafter=["eagle", "draft_model", "ngram"], topk=[1, 4], overlap=[False, True], graphs=[False, True])
def test_constrained_output_matches_plain(run, baseline, require, settings, workloads):
    scenario = constrained(workloads, 0.5)
    assert_same_tokens(run(settings, scenario), baseline(settings.as_plain(), scenario))
    require(Evidence.CONSTRAINT_CHANGED_TOKEN)


@each(topk=[1, 4], overlap=[False, True])
def test_constraints_survive_preemption(run, baseline, require, settings, workloads):
    scenario = constrained(workloads, 0.5)
    assert_same_tokens(run(replace(settings, max_total_tokens=112), scenario), baseline(settings.as_plain(), scenario))
    require(Evidence.CONSTRAINT_CHANGED_TOKEN, Evidence.PREEMPTIONS)
