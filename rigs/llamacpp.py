"""llama.cpp pairs: correct ones that must pass, and wrong ones that must not."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from rigs.gguf_files import Weights
from rigs.kit import DRAFTER, TARGET, Kit
from rigs.trial import GREEN, Bench, Trial, expect, expect_failure, expect_pass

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


def pair(bench: Bench, precision: str, flags: str, both: str = "", model: Path | None = None, extra: str = "") -> str:
    kit, target = bench.kit, bench.kit.gguf(TARGET, precision)
    baseline, candidate = kit.llama_server(target, both), kit.llama_server(model or target, f"{both} {flags}")
    return f"--config={bench.config(baseline, candidate, extra)}"


def alone(bench: Bench, precision: str, flags: str) -> str:
    return f"--config={bench.config(None, bench.kit.llama_server(bench.kit.gguf(TARGET, precision), flags))}"


def nudged(name: str, weights: Weights) -> Weights:
    """One matrix in 210 gets an error of a quarter of its size."""
    if name != "blk.15.ffn_down.weight":
        return weights
    return weights + np.random.default_rng(0).normal(0, weights.std() / 4, weights.shape).astype(np.float32)


def correct(bench: Bench, precision: str, drafter: str) -> None:
    expect_pass(bench.run(pair(bench, precision, NGRAM if drafter == "ngram" else draft_model(bench.kit))))


def brief(bench: Bench) -> None:
    expect_pass(bench.run(pair(bench, "q8_0", NGRAM), UNDER_LOAD, "test_stops.py", "test_aborts_leave_nothing_behind"))


def lora(bench: Bench) -> None:
    adapters = f"--lora '{bench.kit.lora(1)},{bench.kit.lora(2)}'"
    expect_pass(bench.run(pair(bench, "q8_0", NGRAM, both=adapters), "test_toggling"))


def in_turn(bench: Bench) -> None:
    expect_pass(
        bench.run(pair(bench, "q8_0", NGRAM, extra="in_turn = true"), *bench.select(UNDER_LOAD, "test_stops.py"))
    )


def through_openai(bench: Bench) -> None:
    expect_pass(bench.run(pair(bench, "q8_0", NGRAM), "--engine=openai", *bench.select("test_tree_parity.py")))


def under_load(bench: Bench) -> None:
    for seed in SEEDS:
        flags = draft_model(bench.kit) if seed % 2 else NGRAM
        expect_pass(bench.run(pair(bench, "q8_0", flags), UNDER_LOAD, f"--seed={seed}"))


def wrong_flags(bench: Bench, precision: str, flags: str) -> None:
    expect_failure(bench.run(pair(bench, precision, f"{NGRAM} {flags}"), *bench.select(UNDER_LOAD, SCORES)))


def wrong_weights(bench: Bench) -> None:
    model = bench.kit.gguf(TARGET, "f32", nudged)
    expect_failure(bench.run(pair(bench, "f32", NGRAM, model=model), *bench.select(UNDER_LOAD, SCORES)))


def finetuned_twin(bench: Bench) -> None:
    """Its metadata is the target's, so it is judged and not refused."""
    expect_failure(bench.run(pair(bench, "q8_0", NGRAM, model=bench.kit.gguf(DRAFTER, "q8_0")), UNDER_LOAD, SCORES))


def different_models(bench: Bench) -> None:
    outcome = bench.run(pair(bench, "q8_0", NGRAM, model=bench.kit.gguf(TARGET, "q4_0")))
    expect(outcome.status == 2 and "different models" in outcome.text, "a pair of different models must be refused")


def never_drafts(bench: Bench) -> None:
    outcome = bench.run(pair(bench, "q8_0", NEVER_DRAFTS), *bench.select(UNDER_LOAD))
    expect(outcome.status == 3 and not outcome.having(GREEN), "a candidate that never drafts must exit 3 with no pass")


def recorded(bench: Bench, precision: str, flags: str) -> str:
    path = bench.reports / "recording.json"
    expect(bench.call("record", path, alone(bench, precision, flags)).status == 0, "the recording must be made")
    return f"--recording={path}"


def harmless_changes(bench: Bench, precision: str) -> None:
    recording = recorded(bench, precision, NGRAM)
    for number, flags in enumerate(HARMLESS):
        selection = ("test_regression.py",) if number or bench.expected_only else ()
        expect_pass(bench.run(alone(bench, precision, f"{NGRAM} {flags}"), recording, *selection))


def lower_acceptance(bench: Bench) -> None:
    recording = recorded(bench, "q8_0", draft_model(bench.kit))
    outcome = bench.run(alone(bench, "q8_0", draft_model(bench.kit, 2)), recording, *bench.select("test_regression.py"))
    failed = [name.partition("::")[2] for name in outcome.having(("failed",))]
    expect(failed == ["test_acceptance_holds"], f"the acceptance alone must fail, not {failed}")


def trials() -> Iterator[Trial]:
    yield Trial("llamacpp-brief", brief, short=True)
    for precision in ("f32", "q8_0"):
        for drafter in ("ngram", "draft"):
            yield Trial(f"llamacpp-{precision}-{drafter}", partial(correct, precision=precision, drafter=drafter))
    yield Trial("llamacpp-lora", lora)
    yield Trial("llamacpp-in-turn", in_turn)
    yield Trial("llamacpp-openai", through_openai)
    yield Trial("llamacpp-under-load", under_load)
    yield Trial("wrong-twin", finetuned_twin, short=True)
    yield Trial("wrong-weights", wrong_weights)
    yield Trial("wrong-kv-8bit", partial(wrong_flags, precision="f32", flags="-ctk q8_0 -ctv q8_0"))
    yield Trial("wrong-rope-base", partial(wrong_flags, precision="f32", flags="--rope-freq-base 95000"))
    yield Trial("wrong-kv-4bit", partial(wrong_flags, precision="q8_0", flags="-ctk q4_0 -ctv q4_0"))
    yield Trial("wrong-rope-scale", partial(wrong_flags, precision="q8_0", flags="--rope-freq-scale 0.8"))
    yield Trial("different-models", different_models)
    yield Trial("never-drafts", never_drafts)
    for precision in ("f32", "q8_0"):
        yield Trial(f"recording-harmless-{precision}", partial(harmless_changes, precision=precision))
    yield Trial("recording-lower-acceptance", lower_acceptance)
