"""After a step, the target's recurrent states are those of exactly the committed tokens."""

from collections.abc import Iterator

import numpy as np

from specparity.engine.trace import Decoded
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

MOST_ERROR = 0.25
"""The most that any precision may move a state, as a share of its norm. A state of zeros is off by 1."""


def _wrong_state(run: JudgedRun, story: RequestStory, event: Decoded) -> Finding | None:
    """A state's entries are small and vary with the model, so each layer's error is taken relative to its norm."""
    assert run.oracle is not None
    read = story.tokens[: event.root + 1] + event.tokens[:-1]
    if event.state is None or (expected := run.oracle.recurrent_states(read)) is None:
        return None
    if event.state.shape != expected.shape:
        run.misfit = f"the trace's recurrent states have the shape {event.state.shape}, and not {expected.shape}"
        return None
    run.evidence[Evidence.STATES] += 1
    for layer, (right, shown) in enumerate(zip(expected, event.state, strict=True)):
        if not (error := np.linalg.norm(shown - right) / np.linalg.norm(right)) <= min(run.tolerance.kv, MOST_ERROR):
            claim, actual = "the recurrent state is not the oracle's", f"recurrent layer {layer} is off by {error:.1%}"
            return story.finding(Phase.COMPACT, claim, event.step, position=len(read) - 1, actual=actual)
    return None


def states_match(run: JudgedRun) -> Iterator[Finding]:
    """Each state costs the oracle a pass. So it checks an admission's first and last, and the others after an error."""
    assert run.oracle is not None
    for story in run.stories.values():
        for admission in story.admissions:
            steps = admission.decodes
            if all(event.state is None for event in steps):
                if steps and not run.trace and run.oracle.recurrent_states(story.tokens[:1]) is not None:
                    run.unseen.add("recurrent states")
                    return
                continue
            spoiled = any(one.request == story.request.id and one.phase is Phase.VERIFY for one in run.findings)
            if spoiled or any(_wrong_state(run, story, event) for event in steps[:1] + steps[1:][-1:]):
                findings = filter(None, (_wrong_state(run, story, event) for event in steps))
                yield from filter(None, [next(findings, None)])
