"""The client for TensorRT-LLM, against a mock that is as strict as its request models."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from test_clients import toy_tokenizer
from toy_tensorrt import serving_tensorrt

from specparity.engine.errors import InputError
from specparity.harness import Chat, Connection, Message, Query, Refused, Unsupported
from specparity.harness.clients.openai.client import OpenAIClient
from specparity.harness.clients.tensorrt import TensorRTClient

CONTEXT = 256
CHAT = Chat((Message("user", "one two one two"),))
PARITY = "test_speculation_matches_plain[workload=concurrent]"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "toy").mkdir()
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT, "sliding_window": 100}))
    return toy_tokenizer(folder)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **fields: stack.enter_context(serving_tensorrt(context=CONTEXT, **fields))


@pytest.fixture
def connect(serve, model):
    with ExitStack() as stack:

        def connected(kind=TensorRTClient, args=(), **fields):
            server = serve(drafts=4, **fields)
            client = stack.enter_context(closing(kind(Connection(url=server.url, model=model, args=dict(args)))))
            return client, client.describe(), server.toy

        yield connected


@pytest.fixture
def judge(project, serve, model):
    def run(*cases, **fields):
        baseline, candidate = serve(), serve(drafts=4, **fields)
        flags = "--engine=tensorrt", f"--model={model}", "--precision=f32", "--report=out"
        result = project.cli("run", *flags, "--baseline", baseline.url, "--candidate", candidate.url, *cases)
        assert not candidate.toy.died
        return result

    return run


def not_passed(project):
    return {case["id"].partition("::")[2] for case in project.report()["cases"] if case["verdict"] != "passed"}


def test_a_right_pair_passes_on_its_routes(judge, project):
    """The mock does not reason, and samples need top logprobs by id."""
    result = judge("test_routes.py", PARITY, "test_around_each_boundary", "test_a_full_batch_is_aborted")
    assert result.status == 0, result.out
    assert {name.partition("[")[0] for name in not_passed(project)} == {"test_reasoning", "test_sampled_choices_differ"}


def test_each_parameter_of_its_schema_is_judged(judge, project):
    result = judge("test_parameters.py")
    assert result.status == 0, result.out
    passed = " ".join(case["id"] for case in project.report()["cases"] if case["verdict"] == "passed")
    names = "temperature top_k top_p min_p seed max_tokens stop stop_token_ids logit_bias truncate_prompt_tokens"
    assert [name for name in names.split() if f"parameter={name}" not in passed] == []


@pytest.mark.parametrize(
    ("fields", "case"),
    [
        ({"flaw": "accepts_near"}, "test_speculation_matches_plain"),
        ({"wrong": "stream"}, "test_chunks_join_to_the_whole_answer"),
        ({"wrong": "choices"}, "test_several_choices"),
        ({"wrong": "mask"}, "test_structured_output[structure=schema]"),
    ],
)
def test_a_wrong_candidate_fails(judge, project, fields, case):
    assert judge(case, **fields).status == 1
    assert "failed" in project.verdicts().values() and "engine_error" not in project.verdicts().values()


@pytest.mark.parametrize("query", [Query("one two", 4, n=2), Query(CHAT, 4, schema={"type": "object"})])
def test_it_is_asked_in_its_own_terms(connect, query):
    with pytest.raises(Refused, match="HTTP 400"):
        connect(OpenAIClient)[0].answer(query)
    assert len(connect()[0].answer(query).choices) == query.n


def test_only_chats_get_a_cache_salt_and_each_its_own(connect):
    client, _, toy = connect()
    for prompt in (CHAT, CHAT, "one two"):
        client.answer(Query(prompt, 2))
    first, second, completion = (body.get("cache_salt") for _, body in toy.bodies[-3:])
    assert first and second and first != second and completion is None


def test_a_candidate_behind_a_proxy_is_never_asked_for_logprobs(connect):
    client, _, toy = connect(owner="proxy")
    with pytest.raises(Unsupported, match="no logprobs under speculation"):
        client.answer(Query("one", 2, logprobs=2))
    assert not toy.died and connect(OpenAIClient, owner="proxy")[2].died


def test_sizes_come_from_the_model_and_the_defaults(connect):
    _, info, _ = connect()
    assert (info.name, info.version, info.context) == ("TensorRT-LLM", "1.3.0", CONTEXT)
    assert (info.boundaries, info.batch_sizes) == ({"window": 100, "block": 32}, ())


def test_given_sizes_win_and_reach_no_request(connect):
    sizes = {"max_seq_len": 200, "max_num_tokens": 128, "max_batch_size": 8, "tokens_per_block": 64}
    client, info, toy = connect(args=sizes | {"seed": 7})
    assert (info.context, info.boundaries, info.batch_sizes) == (200, {"window": 100, "block": 64, "chunk": 128}, (8,))
    client.answer(Query("one", 2))
    assert toy.bodies[-1][1]["seed"] == 7 and not any(sizes.keys() & body.keys() for _, body in toy.bodies)


@pytest.mark.parametrize("size", [0, "64", True])
def test_a_size_that_is_none_is_refused(connect, size):
    with pytest.raises(InputError, match="max_seq_len must be a positive whole number"):
        connect(args={"max_seq_len": size})


@pytest.mark.parametrize("text", ["", "[]", '{"max_position_embeddings": "many"}'])
def test_a_damaged_config_states_no_context(connect, model, text):
    (Path(model) / "config.json").write_text(text)
    assert connect()[1].context is None
