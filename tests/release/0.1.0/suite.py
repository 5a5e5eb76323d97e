"""A user's suite, written against 0.1.0: every fixture, workload and method that the bundled suites showed."""

import pytest

from specparity.engine.trace import Decoded
from specparity.harness import Evidence, Feature, Request, Scenario, Settings, assert_same_tokens, each

WORKLOADS = """short long concurrent odd wide tide mixed toggle swap repeat again fork evict_target evict_draft
    evict_state racing crowd aborts at_the_limit unstopped""".split()


@each(topk=[4])
def test_a_run(run, baseline, needs, require, settings, workloads):
    needs(Feature.TRACE)
    scenario = workloads.scenario(workloads.requests("r", workloads.some(2), 0.3))
    judged = run(settings, scenario)
    assert_same_tokens(judged, baseline(settings.as_plain(), scenario))
    assert judged.settings.topk == 4 and list(judged.trace.of(Decoded))
    assert judged.stories["r0"].output == judged.outputs["r0"] and judged.stories["r0"].step_of(4) == 1
    require(Evidence.ACCEPTED_DRAFTS)


@each()
def test_workloads(run, settings, workloads):
    assert all(workloads[name].requests for name in WORKLOADS)
    prompts = workloads.prompts
    assert prompts.short and prompts.long and prompts.repetitive and prompts.odd and prompts.new_tokens
    assert workloads.grammar(1, recurring=True).edges and workloads.swayable and workloads.info.adapters
    assert (workloads.default_adapter, workloads.logprobs, workloads.ample(0.5)) == (None, 0, 0.5)
    assert workloads.witness("w", 0.5) == [] and workloads.request("r", (5,), 0.5).max_new_tokens == 20
    free = run(settings.as_plain(), workloads["unstopped"])
    scenario = workloads.stopping("length", free.outputs)
    assert workloads.extended(scenario, run(settings, scenario).outputs).requests


@each()
def test_the_reference_engines_fixtures(serve, refused, edited, assert_attention, oracle_golden):
    serve(Scenario.together(Request("r", (5, 6), 2)), edited("dense", rms_norm_eps=1e-3), drafter=None)
    with refused("topk=0"):
        Settings(topk=0)
    assert_attention(Settings(), "decode", None, 0)
    assert oracle_golden("mixed-dense")["requests"]


@pytest.mark.parametrize("name", ["stored_golden", "engine_option", "scored_outputs", "recording", "whole_run"])
def test_other_fixtures(request, name):
    assert request._fixturemanager.getfixturedefs(name, request.node)
