"""llama.cpp pairs: correct ones that must pass, and wrong ones that must not."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from rigs.gguf_files import Weights
from rigs.kit import DRAFTER, TARGET, Kit
from rigs.trial import GREEN, RigRun, Runner, expect, expect_failure, expect_pass

NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"
NEVER_DRAFTS = "--spec-type ngram-simple --spec-ngram-simple-size-n 200 --spec-ngram-simple-size-m 200"
UNDER_LOAD = "test_speculation_matches_plain[workload=concurrent]"
SCORES = "test_scores_stay_within_noise"
SEEDS = range(10)
HARMLESS = (
    "-fa off",
    "-ub 8",
    "-ub 16 -fa off",
    "-ub 3",
    "--kv-unified",
    "-ctk f32 -ctv f32",
    "-ctk f32 -ctv f32 -fa off -ub 24",
    "--no-repack -ub 5",
    "--kv-unified -fa off -ub 31",
    "-ub 1",
)
"""Flags that change the order of sums or add precision."""


def draft_model(kit: Kit, most: int = 4) -> str:
    return f"-md '{kit.gguf(DRAFTER, 'q8_0')}' --spec-type draft-simple --spec-draft-n-max {most} --spec-draft-p-min 0"


def pair(runner: Runner, precision: str, flags: str, both: str = "", model: Path | None = None, extra: str = "") -> str:
    kit, target = runner.kit, runner.kit.gguf(TARGET, precision)
    baseline, candidate = kit.llama_server(target, both), kit.llama_server(model or target, f"{both} {flags}")
    return f"--config={runner.config(baseline, candidate, extra)}"


def alone(runner: Runner, precision: str, flags: str) -> str:
    return f"--config={runner.config(None, runner.kit.llama_server(runner.kit.gguf(TARGET, precision), flags))}"


def nudged(name: str, weights: Weights) -> Weights:
    """One matrix in 210 gets an error of a quarter of its size."""
    if name != "blk.15.ffn_down.weight":
        return weights
    return weights + np.random.default_rng(0).normal(0, weights.std() / 4, weights.shape).astype(np.float32)


def correct(runner: Runner, precision: str, drafter: str) -> None:
    expect_pass(runner.run(pair(runner, precision, NGRAM if drafter == "ngram" else draft_model(runner.kit))))


def brief(runner: Runner) -> None:
    expect_pass(
        runner.run(pair(runner, "q8_0", NGRAM), UNDER_LOAD, "test_stops.py", "test_aborts_leave_nothing_behind")
    )


def penalties(runner: Runner) -> None:
    """A build that refuses these requests on both sides would leave them `unsupported`."""
    outcome = runner.run(pair(runner, "f32", NGRAM), "test_penalties_count_accepted_drafts", "test_options.py")
    expect_pass(outcome)
    expect(outcome.having(GREEN) == outcome.cases.keys(), "every penalty and option must be judged")


def lora(runner: Runner) -> None:
    adapters = f"--lora '{runner.kit.lora(1)},{runner.kit.lora(2)}'"
    expect_pass(runner.run(pair(runner, "q8_0", NGRAM, both=adapters), "test_toggling"))


def in_turn(runner: Runner) -> None:
    expect_pass(
        runner.run(pair(runner, "q8_0", NGRAM, extra="in_turn = true"), *runner.select(UNDER_LOAD, "test_stops.py"))
    )


def through_openai(runner: Runner) -> None:
    expect_pass(runner.run(pair(runner, "q8_0", NGRAM), "--engine=openai", *runner.select("test_tree_parity.py")))


def under_load(runner: Runner) -> None:
    for seed in SEEDS:
        flags = draft_model(runner.kit) if seed % 2 else NGRAM
        expect_pass(runner.run(pair(runner, "q8_0", flags), UNDER_LOAD, f"--seed={seed}"))


def wrong_flags(runner: Runner, precision: str, flags: str) -> None:
    expect_failure(runner.run(pair(runner, precision, f"{NGRAM} {flags}"), *runner.select(UNDER_LOAD, SCORES)))


def wrong_weights(runner: Runner) -> None:
    model = runner.kit.gguf(TARGET, "f32", nudged)
    expect_failure(runner.run(pair(runner, "f32", NGRAM, model=model), *runner.select(UNDER_LOAD, SCORES)))


def finetuned_twin(runner: Runner) -> None:
    """Its metadata is the target's, so it is judged and not refused."""
    expect_failure(runner.run(pair(runner, "q8_0", NGRAM, model=runner.kit.gguf(DRAFTER, "q8_0")), UNDER_LOAD, SCORES))


def different_models(runner: Runner) -> None:
    outcome = runner.run(pair(runner, "q8_0", NGRAM, model=runner.kit.gguf(TARGET, "q4_0")))
    expect(outcome.status == 2 and "different models" in outcome.text, "a pair of different models must be refused")


def never_drafts(runner: Runner) -> None:
    outcome = runner.run(pair(runner, "q8_0", NEVER_DRAFTS), *runner.select(UNDER_LOAD))
    expect(outcome.status == 3 and not outcome.having(GREEN), "a candidate that never drafts must exit 3 with no pass")


def recorded(runner: Runner, precision: str, flags: str) -> str:
    path = runner.reports / "recording.json"
    expect(runner.call("record", path, alone(runner, precision, flags)).status == 0, "the recording must be made")
    return f"--recording={path}"


def harmless_changes(runner: Runner, precision: str) -> None:
    recording = recorded(runner, precision, NGRAM)
    for number, flags in enumerate(HARMLESS):
        selection = ("test_regression.py",) if number or runner.expected_only else ()
        expect_pass(runner.run(alone(runner, precision, f"{NGRAM} {flags}"), recording, *selection))


def lower_acceptance(runner: Runner) -> None:
    recording = recorded(runner, "q8_0", draft_model(runner.kit))
    outcome = runner.run(
        alone(runner, "q8_0", draft_model(runner.kit, 2)), recording, *runner.select("test_regression.py")
    )
    failed = [name.partition("::")[2] for name in outcome.having(("failed",))]
    expect(failed == ["test_acceptance_holds"], f"the acceptance alone must fail, not {failed}")


def trials() -> Iterator[RigRun]:
    yield RigRun("llamacpp-brief", brief, short=True)
    for precision in ("f32", "q8_0"):
        for drafter in ("ngram", "draft"):
            yield RigRun(f"llamacpp-{precision}-{drafter}", partial(correct, precision=precision, drafter=drafter))
    yield RigRun("llamacpp-penalties", penalties)
    yield RigRun("llamacpp-lora", lora)
    yield RigRun("llamacpp-in-turn", in_turn)
    yield RigRun("llamacpp-openai", through_openai)
    yield RigRun("llamacpp-under-load", under_load)
    yield RigRun("wrong-twin", finetuned_twin, short=True)
    yield RigRun("wrong-weights", wrong_weights)
    yield RigRun("wrong-kv-8bit", partial(wrong_flags, precision="f32", flags="-ctk q8_0 -ctv q8_0"))
    yield RigRun("wrong-rope-base", partial(wrong_flags, precision="f32", flags="--rope-freq-base 95000"))
    yield RigRun("wrong-kv-4bit", partial(wrong_flags, precision="q8_0", flags="-ctk q4_0 -ctv q4_0"))
    yield RigRun("wrong-rope-scale", partial(wrong_flags, precision="q8_0", flags="--rope-freq-scale 0.8"))
    yield RigRun("different-models", different_models)
    yield RigRun("never-drafts", never_drafts)
    for precision in ("f32", "q8_0"):
        yield RigRun(f"recording-harmless-{precision}", partial(harmless_changes, precision=precision))
    yield RigRun("recording-lower-acceptance", lower_acceptance)
