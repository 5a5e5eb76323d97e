"""`specparity acceptance`, through the command line."""

import json
import shutil

import pytest
import torch

from specparity.engine.requests import Request
from specparity.engine.settings import DRAFTERS, TARGETS, TreeShape
from specparity.harness.acceptance import capacity, continuations
from specparity.harness.checkpoints import MODELS
from specparity.harness.cli import main
from specparity.harness.oracle import Oracle, accepted_path
from specparity.harness.oracle.weights import Weights
from specparity.harness.prompts import Chat, FolderTokenizer, Message

PROMPTS = ((5, 9, 200, 31), (77,), (40, 41, 42, 40, 41, 42, 40))
TREE = ("--num-steps", "3", "--topk", "4", "--num-draft-tokens", "8")


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def counts(result, shape=0):
    return [request["accepted_per_step"] for request in result["shapes"][shape]["requests"]]


@pytest.fixture
def prompts(tmp_path):
    path = write_lines(tmp_path / "prompts.jsonl", ({"input_ids": prompt} for prompt in PROMPTS))
    return ("--prompts", path, "--max-new-tokens", 12)


@pytest.fixture
def acceptance(tmp_path):
    def run(*flags, model="dense", draft="eagle", status=0, report="report"):
        words = ["acceptance", "--model", model, "--draft", draft, *flags, "--report", tmp_path / report]
        assert main(list(map(str, words))) == status
        path = tmp_path / report / "acceptance.json"
        return json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def recording(acceptance, prompts, tmp_path):
    """What a correct engine would write down: it knows no token past its output."""
    steps = counts(acceptance(*prompts, *TREE, report="first"))
    return [
        {"input_ids": line["input_ids"], "output_ids": line["output_ids"], "accepted_per_step": own}
        for line, own in zip(read_lines(tmp_path / "first/tokens.jsonl"), steps, strict=True)
    ]


def step_by_step(kind, prompt, shape, limit):
    oracle = Oracle(MODELS / "dense")
    drafter = oracle.drafter(kind, MODELS / kind)
    tokens, steps = prompt + oracle.generate(Request("r", prompt, 1), None), []
    while len(tokens) < len(prompt) + limit:
        (proposal,) = drafter.trees(tokens, None, (len(tokens) - 1,), shape)
        following = oracle.generate(Request("r", tokens, shape.num_steps + 1, ignore_eos=True), None)
        steps.append(len(accepted_path(proposal.tree, following)))
        tokens += following[: steps[-1] + 1]
    return steps


@pytest.mark.parametrize("kind", DRAFTERS)
def test_counts_equal_a_speculative_loop(acceptance, prompts, kind):
    result = acceptance(*prompts, "--ignore-eos", draft=kind)
    assert (result["schema"], result["drafter"], result["tokens_not_greedy"]) == (1, kind, 0)
    assert counts(result) == [step_by_step(kind, prompt, TreeShape(3, 1, 4), 12) for prompt in PROMPTS]


def test_repeated_flags_ask_for_several_shapes(acceptance, prompts, capsys):
    result = acceptance(*prompts, "--ignore-eos", "--num-steps", 2, "--topk", 1, "--topk", 4)
    assert [(one["num_steps"], one["topk"], one["num_draft_tokens"]) for one in result["shapes"]] == [
        (2, 1, 3),
        (2, 4, 6),
    ]
    assert counts(result, 1)[0] == step_by_step("eagle", PROMPTS[0], TreeShape(2, 4, 6), 12)
    tree, steps = result["shapes"][1], [step for request in counts(result, 1) for step in request]
    assert tree["accept_length"] == pytest.approx(1 + sum(steps) / len(steps))
    assert tree["accept_length"] == pytest.approx(1 + sum(tree["accepted_by_depth"]))
    assert tree["histogram"] == [steps.count(accepted) for accepted in range(3)]
    assert f"{tree['accept_length']:.3f}" in capsys.readouterr().out


def test_an_eos_ends_the_request_and_clips_no_step(acceptance, prompts, tmp_path):
    second = Oracle(MODELS / "dense").generate(Request("r", PROMPTS[0], 2), None)[1]
    model = shutil.copytree(MODELS / "dense", tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": second}))
    assert counts(acceptance(*prompts, model=model, draft="dense"))[0] == [3]


def test_the_chat_template_is_applied_and_said_so(acceptance, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("hello\n")
    tokenizer = FolderTokenizer(MODELS / "dense")
    flags = ("--prompts", tmp_path / "texts.txt", "--max-new-tokens", 2, "--ignore-eos")
    for more, said, tokens in (
        ((), "chat template was applied to 1", tokenizer.encode_chat(Chat((Message("user", "hello"),)))),
        (("--no-chat-template",), "chat template was turned off", tokenizer.encode("hello")),
    ):
        assert acceptance(*flags, *more)["chat_template_applied"] == (not more)
        assert said in capsys.readouterr().out
        assert read_lines(tmp_path / "report/tokens.jsonl")[0]["input_ids"] == list(tokens)


def test_only_texts_need_a_tokenizer(acceptance, prompts, tmp_path, capsys):
    model = shutil.copytree(MODELS / "dense", tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    acceptance(*prompts, model=model)
    acceptance(model=model, status=2)
    assert "the model has no tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "draft"), list(zip(TARGETS, ("eagle3", "dflash", "mtp", "eagle"), strict=True)))
def test_streaming_counts_the_same_with_one_layer_in_memory(acceptance, prompts, tmp_path, monkeypatch, model, draft):
    resident = acceptance(*prompts, model=model, draft=draft, report="first")
    load, most = Weights.__getitem__, set()

    def watched(weights, name):
        tensor = load(weights, name)
        if weights.folder.name == model:
            most.add(len({name.split(".")[1] for name in weights._loaded if name.startswith("layers.")}))
        return tensor

    monkeypatch.setattr(Weights, "__getitem__", watched)
    monkeypatch.setattr(continuations, "STREAMED_TOKENS", 40)
    streamed = acceptance("--tokens", tmp_path / "first/tokens.jsonl", model=model, draft=draft)
    assert streamed["shapes"] == resident["shapes"]
    assert max(most) == 1


def test_a_correct_recording_reaches_the_acceptance(acceptance, recording, tmp_path, capsys):
    result = acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", recording), *TREE)
    assert result["steps_reported"] == sum(len(line["accepted_per_step"]) for line in recording)
    assert result["differences"] == []
    assert "The engine reaches" in capsys.readouterr().out


def test_a_recording_that_loses_a_draft_fails_unless_noise_explains_it(acceptance, recording, tmp_path, capsys):
    steps = recording[0]["accepted_per_step"]
    step = next(index for index, accepted in enumerate(steps[:-1]) if accepted)
    steps[step : step + 1] = [steps[step] - 1, 0]
    path = write_lines(tmp_path / "engine.jsonl", recording)
    first = acceptance("--tokens", path, *TREE, status=1)["differences"][0]
    assert (first["request"], first["step"], first["expected"] - first["reported"]) == (0, step, 1)
    assert f"engine.jsonl, line 1, step {step}: accepted" in capsys.readouterr().out
    assert acceptance("--tokens", path, *TREE, "--noise", 50)["differences"][0]["near_tie"]


def test_given_tokens_are_verified(acceptance, recording, tmp_path, capsys):
    line = {"input_ids": recording[0]["input_ids"], "output_ids": recording[0]["output_ids"]}
    line["output_ids"][-1] ^= 1
    assert acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", [line]))["tokens_not_greedy"] == 1
    assert "1 off the target's greedy choice" in capsys.readouterr().out


def test_what_cannot_fit_is_refused_before_loading(acceptance, prompts, monkeypatch, capsys):
    monkeypatch.setattr(capacity, "available", lambda device: 6 << 20)
    monkeypatch.setattr(Weights, "__getitem__", lambda weights, name: pytest.fail(f"{name} was loaded"))
    acceptance(*prompts, status=2)
    assert "cpu has 6 MiB; with --tokens the layers are streamed" in capsys.readouterr().err


def test_outputs_without_a_step_are_undecided(acceptance, tmp_path):
    path = write_lines(tmp_path / "engine.jsonl", [{"input_ids": [5], "output_ids": [2]}])
    assert acceptance("--tokens", path, status=3)["shapes"][0]["accept_length"] is None


def test_a_missing_device_is_undecided(acceptance, prompts, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert acceptance(*prompts, "--device", "cuda", status=3) is None


@pytest.mark.parametrize(
    ("flags", "draft", "message"),
    [
        (("--topk", 2), "pard", "chains only"),
        (("--num-steps", 0), "eagle", "num_steps=0"),
        (("--num-draft-tokens", 9), "eagle", "give only 4 nodes"),
        (("--topk", 1, "--topk", 2, "--topk", 3, "--num-steps", 1, "--num-steps", 2), "eagle", "given 2 times"),
        (("--max-new-tokens", 1), "eagle", "2 or more"),
        (("--max-new-tokens", 10**9), "eagle", "exceed the target's context"),
        ((), "lora_a", "has no config.json"),
    ],
)
def test_bad_flags_are_refused(acceptance, prompts, capsys, flags, draft, message):
    acceptance(*prompts, *flags, draft=draft, status=2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [5]', "one whole JSON object"),
        ('{"input_ids": [5]}', "must each hold a token"),
        ('{"input_ids": [5], "output_ids": [6.5]}', "output_ids must be a list of whole numbers"),
        ('{"input_ids": [5], "output_ids": [6, 999]}', "token 999 is outside"),
        ('{"input_ids": [5], "output_ids": [6, 7, 8], "accepted_per_step": [2, 1]}', "nor the bonus tokens"),
    ],
)
def test_a_bad_tokens_file_is_refused_with_its_line(acceptance, tmp_path, capsys, line, message):
    (tmp_path / "engine.jsonl").write_text(f"\n{line}\n")
    acceptance("--tokens", tmp_path / "engine.jsonl", status=2)
    error = capsys.readouterr().err
    assert "engine.jsonl, line 2: " in error
    assert message in error
