"""The candidate is the engine that the baseline or the recording shows, in what no token gives away."""


def test_scores_stay_within_noise(run, settings, workloads, scored_outputs):
    """Every position counts here, while an output shows a small error only where two tokens are nearly tied."""
    scored_outputs.assert_same_scores()
    run(settings, workloads.scenario(workloads.request("drafted", workloads.prompts.repetitive[0], 0.4)))


def test_acceptance_holds(run, settings, recording):
    outputs = {id: output for one in recording.scenarios for id, output in run(settings, one).outputs.items()}
    recording.assert_acceptance_held(outputs)
