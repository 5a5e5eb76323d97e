"""The adapters for SGLang and vLLM, on replies that `python -m rigs.cpu.replies` recorded from the live servers."""

import json
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import httpx
import pytest

from rigs.cpu.replies import SCHEMA, connect, exercise, question
from specparity.harness import (
    Acceptance,
    Call,
    Feature,
    LoadAdapter,
    Request,
    Scenario,
    Settings,
    Submit,
    assert_acceptance_is_the_oracles,
)
from specparity.harness.checks.asserts.caching import surely_cached
from specparity.harness.checks.judge import judge
from specparity.harness.clients.client import Connection, Passes
from specparity.harness.clients.openai.client import OpenAIClient, served_tokenizer
from specparity.harness.clients.openai.replies import acceptance
from specparity.harness.clients.web import Web
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import EngineError, Failure, NotExercised, Unsupported
from specparity.harness.drivers.served.driver import took_effect
from specparity.harness.judging.by_oracle import reference_subject

ENGINES = ("sglang", "vllm")
SHAPES = {"sglang": Settings(topk=4, dtype="float32"), "vllm": Settings(dtype="float32")}


@cache
def subject():
    return reference_subject(Options())


@pytest.fixture
def replayed(monkeypatch):
    """A client whose requests must be the recorded ones. An edit is a pair of texts, old and new, in the replies."""

    def client(engine, *edits, **connection):
        recorded = json.loads(Path(__file__).with_name("replies").joinpath(f"{engine}.json").read_bytes())
        assert recorded["schema"] == SCHEMA
        left = recorded["exchanges"]
        for old, new in edits:
            assert any(old in exchange["reply"] for exchange in left)
            left = [exchange | {"reply": exchange["reply"].replace(old, new)} for exchange in left]

        def answer(transport, request):
            if request.url.path == "/openapi.json":
                return httpx.Response(404)
            exchange = left.pop(0)
            assert question(request) == {"path": exchange["path"], "body": exchange["body"]}
            return httpx.Response(exchange["status"], text=exchange["reply"])

        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
        return connect(engine, "http://127.0.0.1:9", **connection)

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
    assert (info.device, client.acceptance_settings()) == ("cpu", {})
    assert type(client).features | {Feature.LORA, Feature.ROUTES} == info.features | {Feature.SAMPLING}
    assert (Feature.SAMPLING in info.features) == (engine == "vllm")
    usual = {"drafter": "eagle", "num_steps": 3, "graphs": False, "overlap": False, "chunk_size": None, "tp": 1}
    assert (usual | own | {"max_total_tokens": 1024, "prefix_cache": True}).items() <= client.stated().items()


def test_a_servers_relative_tokenizer_lies_in_the_folder_in_which_it_runs():
    assert served_tokenizer(Connection(folder=MODELS), "dense") == MODELS / "dense"
    assert served_tokenizer(Connection(model=str(MODELS / "moe"), folder=MODELS), "dense") == MODELS / "moe"


def test_only_a_hybrid_on_sglang_has_a_state_page(replayed):
    hybrid = ('"uses_mamba_radix_cache": false', '"uses_mamba_radix_cache": true')
    assert "state page" not in replayed("sglang").describe().boundaries
    assert replayed("sglang", hybrid).describe().boundaries["state page"] == 256
    chunked = replayed("sglang", hybrid, ('"chunked_prefill_size": -1', '"chunked_prefill_size": 16')).describe()
    assert surely_cached(chunked) > chunked.context == chunked.boundaries["shortest hit"]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_servers_steps_are_read(replayed, monkeypatch, engine):
    client, seen = replayed(engine), []
    passes = client.passes
    monkeypatch.setattr(client, "passes", lambda: seen.append(passes()))
    list(exercise(client))
    assert seen[0].total > 10
    assert (seen[0].graphed, seen[0].padded, seen[0].preempted) == ({"sglang": 0, "vllm": None}[engine], None, 0)


def described(client, monkeypatch, metrics):
    client.describe()
    monkeypatch.setattr(Web, "text", lambda *_: metrics)
    return client


def test_sglangs_counts_are_taken_once_for_each_replica(replayed, monkeypatch):
    counts = {'cuda_graph_passes_total{mode="decode_cuda_graph",': 7, 'cuda_graph_passes_total{mode="decode_none",': 2}
    counts |= {'cuda_graph_passes_total{mode="prefill_cuda_graph",': 50, "num_retracted_requests_total{": 3}
    page = "".join(
        f'sglang:{series}dp_rank="{dp}",moe_ep_rank="{tp}",pp_rank="0",tp_rank="{tp}"}} {count}.0\n'
        for (series, count), dp, tp in product(counts.items(), range(2), range(4))
    )
    assert described(replayed("sglang"), monkeypatch, page).passes() == Passes(18, 14, None, 6)


VLLM_PAGE = """\
vllm:iteration_tokens_total_count{engine="0"} 20.0
vllm:num_preemptions_total{engine="0"} 4.0
vllm:request_success_total{engine="0",finished_reason="stop"} 1.0
vllm:request_success_total{engine="0",finished_reason="length"} 2.0
"""
WITH_GRAPHS = (
    ('"cudagraph_mode": 0', '"cudagraph_mode": [2, 1]'),
    ('"cudagraph_capture_sizes": []', '"cudagraph_capture_sizes": [8]'),
)
LOGGED = ('"cudagraph_metrics": false', '"cudagraph_metrics": true')


def interval(finished, *rows):
    """What vLLM logs at the end of one. A row has a batch's tokens, its graph's, the kind of graph and a count."""
    lines = [f"Engine 000: Avg prompt throughput: 0.0 tokens/s, Waiting: 0 reqs, Finished: {finished} reqs, GPU KV"]
    lines += [f"| {real:<15} | {size:<13} | {size - real:<12} | {kind:<12} | {n:<5} |" for real, size, kind, n in rows]
    return "".join(f"(APIServer pid=7) INFO 01-01 10:00:00 [loggers.py:347] {line}\r\n" for line in lines)


def test_vllms_configuration_is_no_count_of_replays(replayed, monkeypatch):
    info = (client := replayed("vllm", *WITH_GRAPHS)).describe()
    monkeypatch.setattr(Web, "text", lambda *_: VLLM_PAGE)
    assert client.stated()["graphs"] and client.passes() == Passes(20, None, None, 4)
    assert "--cudagraph-metrics" in info.hints[Feature.GRAPHS]


def test_vllms_replays_are_read_from_its_log_once_that_is_complete(replayed, monkeypatch, tmp_path):
    (log := tmp_path / "log").write_text(interval(9, (4, 8, "FULL", 100)))  # of the server before this one
    client = described(replayed("vllm", *WITH_GRAPHS, LOGGED, log=log), monkeypatch, VLLM_PAGE)
    to_come = [
        interval(1, (5, 8, "PIECEWISE", 3), (8, 8, "FULL", 6)) + interval(0),
        interval(2),
        interval(2, (4, 8, "FULL", 9), (12, 12, "NONE", 2)).partition("\n")[2],
        interval(0),
    ]
    monkeypatch.setattr("time.sleep", lambda _: log.write_bytes(log.read_bytes() + to_come.pop(0).encode()))
    assert client.passes() == Passes(20, 15, 9, 4)


def test_a_log_without_statistics_gives_no_count(replayed, monkeypatch, tmp_path):
    (log := tmp_path / "log").touch()
    monkeypatch.setattr("specparity.harness.clients.vllm.client.PATIENCE", 0)
    assert described(replayed("vllm", LOGGED, log=log), monkeypatch, VLLM_PAGE).passes() == Passes(20, None, None, 4)


def test_vllms_steps_are_read_at_once_while_a_request_is_in_flight(replayed, monkeypatch, tmp_path):
    (log := tmp_path / "log").touch()
    client, seen = described(replayed("vllm", LOGGED, log=log), monkeypatch, VLLM_PAGE), []
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited for the log"))
    monkeypatch.setattr(OpenAIClient, "generate", lambda *_: seen.append(client.passes()))
    client.generate(None)
    assert seen == [Passes(20, None, None, 4)]


@pytest.mark.parametrize(
    ("engine", "name", "old", "new"),
    [
        ("sglang", "speculative_adaptive", False, True),
        ("sglang", "speculative_token_map", None, "hot.pt"),
        ("sglang", "speculative_draft_window_size", None, 64),
        ("sglang", "speculative_draft_model_quantization", None, "fp8"),
        ("sglang", "speculative_algorithm", "EAGLE", "NGRAM"),
        ("sglang", "kv_cache_dtype", "auto", "fp8_e4m3"),
        ("vllm", "num_speculative_tokens_per_batch_size", None, [[1, 4, 3], [5, 8, 1]]),
        ("vllm", "rejection_sample_method", "standard", "fly"),
        ("vllm", "draft_lm_head_quantization", None, "fp8"),
        ("vllm", "method", "eagle", "suffix"),
        ("vllm", "cache_dtype", "auto", "fp8"),
        ("vllm", "long_prefill_token_threshold", 0, 3),
    ],
)
def test_a_setting_that_changes_acceptance_is_named(replayed, engine, name, old, new):
    (client := replayed(engine, tuple(f'"{name}": {json.dumps(value)}' for value in (old, new)))).describe()
    assert client.acceptance_settings() == {name: new}


@pytest.mark.parametrize(
    ("engine", "edit", "drafter", "steps"),
    [
        ("sglang", ('"sglang/eagle"', '"dense"'), "mtp", 3),
        ("sglang", ('"EAGLE"', '"DFLASH"'), "dflash", 7),
        ("vllm", ('"eagle"', '"dflash"'), "dflash", 3),
    ],
)
def test_other_kinds_of_drafter_go_by_our_names(replayed, engine, edit, drafter, steps):
    (client := replayed(engine, edit)).describe()
    runs = client.effective(SHAPES[engine])
    assert (runs.drafter, runs.num_steps) == (drafter, steps)


@pytest.mark.parametrize(
    "edits",
    [
        [('"tp_size": 1', '"tp_size": 8'), ('"dp_size": 1', '"dp_size": 4')],
        [('"tp_size": 1', '"tp_size": 32')],
        [('"max_total_num_tokens": 1024', '"max_total_num_tokens": 100000000')],
    ],
)
def test_a_server_larger_than_the_reference_engine_can_be_is_judged(replayed, edits):
    (client := replayed("sglang", *edits)).describe()
    assert took_effect(client, SHAPES["sglang"], SHAPES["sglang"], frozenset()).shape == SHAPES["sglang"].shape


def test_vllms_own_tokenizer_is_used(replayed):
    client = replayed("vllm", ('"tokenizer": "dense"', f'"tokenizer": "{MODELS / "dense"}"'))
    client.connection = replace(client.connection, model=None)
    assert client.describe().eos_tokens == (2,)


def test_sglang_is_sent_a_requests_options(replayed):
    call = Call(Request("r", (5,), 2, options=(("min_new_tokens", "2"),)))
    assert replayed("sglang")._body(call)["sampling_params"]["min_new_tokens"] == 2


@pytest.mark.parametrize(
    "reply",
    [
        {
            "choices": [{}],
            "metrics": {"speculative_decoding": {"acceptance_histogram": [8, 0, 6, 6], "num_draft_tokens": 60}},
        },
        {"choices": [{"speculative_decoding": {"acceptance_histogram": [8, 0, 6, 6], "total_draft_tokens": 60}}]},
    ],
    ids=["vllm", "tensorrt-llm"],
)
def test_a_histogram_alone_is_read(reply):
    assert acceptance(reply) == Acceptance(30, 60, histogram=(8, 0, 6, 6))


@pytest.mark.parametrize(("path", "drafter"), [("./dense/", "target"), ("draft_model", "draft_model")])
@pytest.mark.parametrize(
    ("engine", "eagle", "method"), [("sglang", "EAGLE", "STANDALONE"), ("vllm", "eagle", "draft_model")]
)
def test_the_target_is_told_from_another_draft_model(replayed, engine, eagle, method, path, drafter):
    client = replayed(engine, (f'"{engine}/eagle"', f'"{path}"'), (f'"{eagle}"', f'"{method}"'))
    client.describe()
    assert client.stated()["drafter"] == drafter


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
