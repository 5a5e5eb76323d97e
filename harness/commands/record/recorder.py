"""Make a recording."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from specparity.engine.errors import insist
from specparity.engine.requests import Output, Request
from specparity.engine.scenario import Scenario
from specparity.harness.baseline.noise import ScoredOutput
from specparity.harness.baseline.recording import Recording, write_recording
from specparity.harness.baseline.scorer import ranked
from specparity.harness.clients.calls import Call
from specparity.harness.core.features import Feature
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Deferred
from specparity.harness.drivers.served.config import load_config
from specparity.harness.judging.by_baseline import BaselineSubject

T = TypeVar("T")

PROMPT_COUNT = 4
NEW_TOKENS = 24
"""The length of recorded outputs. It exceeds a case's, as it takes hundreds of drafts to show a drop in acceptance."""
DEPTH = 20


def record(options: Options, path: Path) -> Recording:
    insist(options.outside, "name the engine to record, as in --engine llamacpp --candidate URL")
    insist(path.parent.is_dir() and not path.is_dir(), f"{path} is not a file in an existing folder")
    config = load_config(options)
    insist(config.options.recording is None, "record makes a new recording, so leave `recording` out")
    for source in filter(None, (options.config, config.options.prompts)):
        insist(source.resolve() != path.resolve(), f"the recording would overwrite {source}")
    with closing(BaselineSubject(config, baseline_optional=True)) as subject:
        recording = _recording(subject)
    write_recording(recording, path)
    return recording


def _recording(subject: BaselineSubject) -> Recording:
    info = subject.driver.describe()
    scorable = Feature.LOGPROBS in info.features and subject.pool.candidate().client.real_tokens
    insist(scorable, "a recording needs token ids and logprobs, and the engine does not show both")
    prompts = subject.make_prompts(PROMPT_COUNT, NEW_TOKENS)
    distinct = dict.fromkeys((*prompts.repetitive, *prompts.short, *prompts.long))
    requests = [Request(f"recorded-{number}", prompt, prompts.new_tokens) for number, prompt in enumerate(distinct)]
    outputs = [subject.driver.run(subject.settings, Scenario.together(each)).outputs[each.id] for each in requests]
    scored_outputs = _in_its_turn(
        subject, lambda: tuple(_scored(subject, *pair) for pair in zip(requests, outputs, strict=True))
    )
    return Recording(info, subject.prompts, subject.noise, scored_outputs)


def _scored(subject: BaselineSubject, request: Request, output: Output) -> ScoredOutput:
    scorer, call, tokens = subject.scorer(subject.settings), Call(request), output.tokens
    rows = tuple(ranked(row)[:DEPTH] for row in scorer.rows(call, tokens))
    cold_rows = tuple(ranked(scorer.cold_row(call, tokens, position))[:DEPTH] for position in range(len(tokens)))
    return ScoredOutput(request, tokens, rows, output.acceptance, cold_rows)


def _in_its_turn(subject: BaselineSubject, work: Callable[[], T]) -> T:
    try:
        return work()
    except Deferred:
        subject.driver.next_turn()
        return work()
