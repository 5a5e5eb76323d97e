"""No forbidden token is committed, and the output is that of constrained plain decoding."""

from dataclasses import replace

from specparity.harness import Automaton, Evidence, Sampling, assert_same_tokens, each, pairs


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


@each(topk=[4])
def test_penalties_rank_unlikely_tokens(run, require, settings, workloads):
    """A grammar of a few tokens is the only way to a choice among negative logits, which a penalty treats apart."""
    samplings = (Sampling(repetition_penalty=3.0), Sampling(repetition_penalty=0.4), Sampling(frequency_penalty=1.0))
    few = Automaton((tuple((token, 0) for token in range(10, 250, 60)),))
    narrow = [
        workloads.request(f"r{n}", prompt, 0.5, constraint=few, sampling=sampling)
        for n, (prompt, sampling) in enumerate(zip(workloads.some(len(samplings)), samplings, strict=True))
    ]
    run(settings, workloads.scenario(narrow, workloads.request("free", workloads.prompts.repetitive[0], 0.5)))
    require(Evidence.CONSTRAINT_CHANGED_TOKEN)
