"""Each of an engine's own generation options does under speculation what it does without."""

from specparity.harness import Evidence, assert_same_tokens


def test_option_applies_to_drafts(run, baseline, require, settings, workloads, engine_option):
    """The request without the option shows that the engine drafts on this prompt, and what the option changed."""
    prompt = workloads.prompts.repetitive[0]
    free = workloads.request("free", prompt, 0.5)
    scenario = workloads.scenario(free, workloads.request("shaped", prompt, 0.5, options=(engine_option,)))
    assert_same_tokens(run(settings, scenario), baseline(settings.as_plain(), scenario))
    require(Evidence.OPTION_CHANGED_TOKEN)
