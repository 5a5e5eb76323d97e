"""The adapters for SGLang and vLLM, on replies that `python -m rigs.cpu.replies` recorded from the live servers."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import httpx
import pytest

from rigs.cpu.replies import SCHEMA, connect, exercise, question
from specparity.harness import Feature, LoadAdapter, Scenario, Settings, Submit, assert_acceptance_is_the_oracles
from specparity.harness.adapters.openai.replies import acceptance
from specparity.harness.adapters.protocol import Run
from specparity.harness.checks.judging import judge
from specparity.harness.inside import ReferenceSubject
from specparity.harness.options import Options
from specparity.harness.outside.effective import took_effect
from specparity.harness.verdicts import EngineError, Failure, NotExercised, Unsupported

ENGINES = ("sglang", "vllm")
SHAPES = {"sglang": Settings(topk=4, dtype="float32"), "vllm": Settings(dtype="float32")}


@cache
def subject():
    return ReferenceSubject(Options())


@pytest.fixture
def replayed(monkeypatch):
    """A client whose requests must be the recorded ones. `edit` is a pair of texts, old and new, in the replies."""

    def client(engine, edit=("", "")):
        recorded = json.loads(Path(__file__).with_name("replies").joinpath(f"{engine}.json").read_bytes())
        assert recorded["schema"] == SCHEMA
        left = recorded["exchanges"]
        assert any(edit[0] in exchange["reply"] for exchange in left)

        def answer(transport, request):
            exchange = left.pop(0)
            assert question(request) == {"path": exchange["path"], "body": exchange["body"]}
            return httpx.Response(exchange["status"], text=exchange["reply"].replace(*edit))

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
        return connect(engine, "http://127.0.0.1:9")

    return client


def judged(client, engine):
    calls, outputs = zip(*exercise(client), strict=True)
    requests = [replace(call.request, adapter=call.adapter) for call in calls[:-1]]
    outputs = {call.request.id: output for call, output in zip(calls, outputs, strict=True)}
    scenario = Scenario((LoadAdapter("lora_a", "lora_a"), *map(Submit, requests)))
    return judge(subject(), Run(SHAPES[engine], scenario, outputs))


@pytest.mark.parametrize("engine", ENGINES)
def test_what_the_adapter_reads_is_what_the_oracle_says(replayed, engine):
    run = judged(replayed(engine), engine)
    assert_acceptance_is_the_oracles(run)
    outputs = run.outputs
    assert run.evidence["logprobs compared"] == 4 and run.evidence["outputs that an adapter changed"] == 1
    assert run.ledger.evidence["requests whose acceptance equals the oracle's"] >= 5
    assert [outputs[id].cached_tokens for id in ("long", "again")] == [0, {"sglang": 39, "vllm": 32}[engine]]
    assert [outputs[id].finish_reason for id in ("stop_token", "stop_string", "abandoned")] == ["stop", "stop", "abort"]
    assert 2 <= len(outputs["abandoned"].tokens) < 8
    assert outputs["abandoned"].tokens == outputs["short"].tokens[: len(outputs["abandoned"].tokens)]


@pytest.mark.parametrize(
    ("engine", "edit"),
    [
        ("sglang", ('"spec_correct_drafts_histogram":[', '"spec_correct_drafts_histogram":[1')),
        ("vllm", ('"per_step_accepted":[1]', '"per_step_accepted":[2]')),
    ],
)
def test_another_count_fails_with_its_request(replayed, engine, edit):
    with pytest.raises(Failure, match=r"(?s)accepted drafts are not the oracle's.*curl -s"):
        assert_acceptance_is_the_oracles(judged(replayed(engine, edit), engine))


@pytest.mark.parametrize(
    ("cached", "steps", "kept"), [(32, [0, 3, 2, 0, 2], None), (32, [3, 2, 0, 2], (3, 2, 0, 2)), (0, [0, 7], (0, 7))]
)
def test_a_step_that_may_be_a_padded_prefill_leaves_only_the_total(cached, steps, kept):
    usage = {"prompt_tokens": 33, "prompt_tokens_details": {"cached_tokens": cached}}
    read = acceptance(
        {"choices": [{}], "usage": usage, "metrics": {"speculative_decoding": {"per_step_accepted": steps}}}
    )
    assert (read.accepted, read.per_step) == (7, kept)


@pytest.mark.parametrize(
    ("engine", "version", "own"),
    [("sglang", "0.5.23", {"topk": 4, "page_size": 1}), ("vllm", "0.35.0", {"topk": 1, "page_size": 32})],
)
def test_the_server_describes_itself(replayed, engine, version, own):
    info = (client := replayed(engine)).describe()
    assert (info.name, info.version, info.precision, sorted(info.adapters)) == (
        *(engine, version, "float32"),
        ["lora_a", "lora_b"],
    )
    assert type(client).features | {Feature.LORA} == info.features
    usual = {"drafter": "eagle", "num_steps": 3, "graphs": False, "overlap": False, "chunk_size": None, "tp": 1}
    assert (usual | own | {"max_total_tokens": 1024, "prefix_cache": True}).items() <= client.stated().items()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_servers_steps_are_read(replayed, monkeypatch, engine):
    client, seen = replayed(engine), []
    passes = client.passes
    monkeypatch.setattr(client, "passes", lambda: seen.append(passes()))
    list(exercise(client))
    assert seen[0].total > 10 and seen[0].graphed == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_setting_that_did_not_take_effect_is_no_pass(replayed, engine):
    (client := replayed(engine)).describe()
    usual, axes = SHAPES[engine], frozenset({"overlap", "num_steps"})
    assert took_effect(client, usual, usual, axes).shape == usual.shape
    with pytest.raises(NotExercised, match="started with overlap=True, and runs with overlap=False"):
        took_effect(client, replace(usual, overlap=True), usual, axes)
    with pytest.raises(Unsupported, match="no flag sets it to 4"):
        took_effect(client, replace(usual, chunk_size=4), usual, axes)


@pytest.mark.parametrize(("engine", "field"), [("sglang", '"output_ids"'), ("vllm", '"finish_reason"')])
def test_a_reply_of_another_shape_is_an_engine_error(replayed, engine, field):
    with pytest.raises(EngineError, match="makes no sense"):
        list(exercise(replayed(engine, (field, '"renamed"'))))
