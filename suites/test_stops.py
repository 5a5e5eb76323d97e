"""Wherever in an accepted run a stop falls, the output is plain decoding's, and so is what later extends it."""

from dataclasses import replace
from itertools import cycle

from specparity.harness import Evidence, Feature, Wait, assert_hits_are_whole, assert_same_tokens, each, listed, pairs


@pairs(
    stop=["length", "token", "string", "eos"],
    target=["dense", "hybrid"],
    drafter=["eagle", "draft_model"],
    topk=[1, 4],
    num_steps=[3, 5],
    overlap=[False, True],
)
def test_stop_inside_an_accepted_run(run, baseline, require, settings, workloads, stop):
    unstopped = baseline(settings.as_plain(), workloads["unstopped"])
    scenario = workloads.stopping(stop, unstopped.outputs)
    plain = baseline(settings.as_plain(), scenario)
    assert_same_tokens(run(settings, workloads.extended(scenario, plain.outputs)), plain)
    require(Evidence.STOPS_INSIDE_RUNS)


@each(target=["hybrid"], topk=[4, 1], overlap=[False, True], page_size=[16])
def test_blocks_end_at_the_stop(run, needs, require, settings, workloads):
    """Each output ends just after a block boundary, and no other request can publish that block in its place."""
    needs(Feature.ORACLE, Feature.PREFIX_CACHE)
    prompts = dict.fromkeys(prompt[:12] for prompt in workloads.prompts.repetitive)
    scenario = workloads.scenario(
        workloads.request(f"r{n}", prompt, max_new_tokens=17 - len(prompt)) for n, prompt in enumerate(prompts)
    )
    run(settings, workloads.extended(scenario, run(settings, scenario).outputs))
    require(Evidence.STOPS_INSIDE_RUNS, Evidence.CACHE_HITS)


@listed({"target": "hybrid", "topk": 4, "num_steps": 5}, {"page_size": 8, "num_steps": 5, "overlap": True})
def test_answers_are_reused_wherever_they_end(run, baseline, needs, require, settings, workloads):
    """Answers of several blocks end on and before a boundary, so a last step may pass one that its answer does not."""
    needs(Feature.ORACLE, Feature.PREFIX_CACHE)
    first = [
        workloads.request(f"r{n}", prompt, max_new_tokens=end - len(prompt), ignore_eos=True)
        for n, (prompt, end) in enumerate(zip(workloads.revealing, cycle((31, 30, 23, 32))))
    ]
    outputs = baseline(settings.as_plain(), workloads.scenario(first)).outputs
    turns = (one.prompt + outputs[one.id].tokens + workloads.prompts.short[0][:3] for one in first)
    scenario = workloads.scenario(first, Wait(), workloads.requests("after", turns, max_new_tokens=3))
    plain = replace(settings.as_plain(), prefix_cache=True, page_size=settings.page_size)
    assert_hits_are_whole(run(settings, scenario), baseline(plain, scenario))
    require(Evidence.STOPS_INSIDE_RUNS, Evidence.CACHE_HITS)


@pairs(
    drafter=["mtp", "pard", "dflash"],
    target=["hybrid", "dense"],
    overlap=[False, True],
    graphs=[False, True],
    page_size=[1, 16],
    topk=[1, 8],
)
def test_drafting_up_to_the_length_limit(run, baseline, require, settings, workloads):
    settings = replace(settings, max_model_len=48)
    limited = run(settings, workloads["at_the_limit"])
    assert_same_tokens(limited, baseline(settings.as_plain(), workloads["at_the_limit"]))
    require(Evidence.AT_LENGTH_LIMIT, Evidence.STOPS_INSIDE_RUNS)
