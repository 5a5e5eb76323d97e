"""`specparity acceptance`, through the command line."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from test_oracle_targets import FAMILIES, random_model

from specparity.engine.requests import Acceptance, Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import DRAFTERS, TARGETS, Settings, TreeShape
from specparity.harness.baseline.noise import Noise, ScoredOutput
from specparity.harness.baseline.recording import Recording, read_recording, write_recording
from specparity.harness.cli import main
from specparity.harness.clients.client import Client
from specparity.harness.commands.acceptance import capacity, counting
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.drivers.folders import edited_copy
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.oracle import Oracle, accepted_path
from specparity.harness.oracle import target as oracle_target
from specparity.harness.oracle.checkpoint import Weights
from specparity.harness.oracle.decoder import Decoder
from specparity.harness.oracle.memo import Memo
from specparity.harness.prompts import Chat, FolderTokenizer, Message
from specparity.harness.prompts.records import Prompts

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
def correct(acceptance, prompts, tmp_path):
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
    assert result["generated_by"] == {"the reference engine": len(PROMPTS)}
    assert counts(result) == [step_by_step(kind, prompt, TreeShape(3, 1, 4), 12) for prompt in PROMPTS]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "draft"), [*(("dense", kind) for kind in DRAFTERS), *((model, "eagle3") for model in TARGETS[1:])]
)
def test_a_gpu_counts_as_the_cpu_does(acceptance, prompts, tmp_path, model, draft):
    shape = () if draft in ("ngram", "pard", "dflash") else TREE
    run = partial(acceptance, *shape, model=model, draft=draft)
    on_cpu = run(*prompts, "--max-new-tokens", 48, "--ignore-eos", report="cpu")
    generated = run(*prompts, "--max-new-tokens", 48, "--ignore-eos", "--device=cuda")
    streamed = run("--tokens", tmp_path / "cpu/tokens.jsonl", "--device=cuda")
    assert generated["generated_by"] == {"the reference engine": len(PROMPTS)}
    assert counts(generated) == counts(streamed) == counts(on_cpu)
    assert any(map(any, counts(on_cpu)))


@pytest.mark.parametrize("family", ["llama3", "qwen2_sliding", "qwen3", "mistral"])
def test_the_reference_engine_generates_for_each_family(acceptance, tmp_path, family):
    random_model(tmp_path / "model", *FAMILIES[family], max_shard_size="20KB")
    path = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": PROMPTS[2]}])
    folders = {"model": tmp_path / "model", "draft": tmp_path / "model"}
    result = acceptance("--prompts", path, "--max-new-tokens", 9, "--ignore-eos", **folders)
    assert (result["generated_by"], counts(result)) == ({"the reference engine": 1}, [[3, 3]])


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
    result = acceptance(*prompts, model=model, draft="dense")
    assert (counts(result)[0], result["generated_by"]) == ([3], {"the reference engine": len(PROMPTS)})


def test_the_oracle_reads_each_request_once_and_generates_nothing(acceptance, prompts, monkeypatch):
    """With a memo that holds one pass, as it does for a large target."""
    layer, passes = Decoder.layer, []
    monkeypatch.setattr(oracle_target, "Memo", lambda megabytes: Memo(0))
    monkeypatch.setattr(Decoder, "layer", lambda net, index, *rest: passes.append(index) or layer(net, index, *rest))
    acceptance(*prompts, "--topk", 1, "--topk", 2, draft="eagle3")
    assert passes.count(0) == len(PROMPTS)


def test_fewer_seats_than_requests_give_the_same(acceptance, prompts, monkeypatch):
    together = acceptance(*prompts)
    monkeypatch.setattr(capacity, "MOST_SEATS", 2)
    monkeypatch.setattr(capacity, "PREFILL_ROWS", 3)
    assert acceptance(*prompts) == together


def test_the_oracle_overrules_the_reference_engine(acceptance, prompts, monkeypatch, capsys):
    right, generate = acceptance(*prompts), counting.generate_greedily

    def spoiled(*args):
        (output, ahead), *others = generate(*args)
        return [(output, (*ahead[:-1], ahead[-1] ^ 1)), *others]

    monkeypatch.setattr(counting, "generate_greedily", spoiled)
    assert acceptance(*prompts)["shapes"] == right["shapes"]
    assert "1 from the oracle, as the reference engine chose tokens that" in capsys.readouterr().out


def test_the_oracle_generates_for_a_target_that_the_engine_cannot_read(acceptance, prompts, tmp_path, capsys):
    model = edited_copy(tmp_path, "dense", rope_scaling={"rope_type": "linear", "factor": 1})
    assert acceptance(*prompts, model=model)["shapes"] == acceptance(*prompts)["shapes"]
    assert "3 from the oracle, as the reference engine cannot run this target" in capsys.readouterr().out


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
    monkeypatch.setattr(counting, "STREAMED_TOKENS", 40)
    streamed = acceptance("--tokens", tmp_path / "first/tokens.jsonl", model=model, draft=draft)
    assert streamed["shapes"] == resident["shapes"]
    assert max(most) == 1


def test_correct_counts_reach_the_acceptance(acceptance, correct, tmp_path, capsys):
    result = acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", correct), *TREE)
    assert result["steps_reported"] == sum(len(line["accepted_per_step"]) for line in correct)
    assert result["differences"] == []
    assert "The engine reaches" in capsys.readouterr().out
    (tmp_path / "engine.json").write_text(json.dumps(json.loads(json.dumps(correct), parse_int=float), indent=1))
    assert acceptance("--tokens", tmp_path / "engine.json", *TREE)["shapes"] == result["shapes"]


def test_a_lost_draft_fails_unless_noise_explains_it(acceptance, correct, tmp_path, capsys):
    steps = correct[0]["accepted_per_step"]
    step = next(index for index, accepted in enumerate(steps[:-1]) if accepted)
    steps[step : step + 1] = [steps[step] - 1, 0]
    path = write_lines(tmp_path / "engine.jsonl", correct)
    first = acceptance("--tokens", path, *TREE, status=1)["differences"][0]
    assert (first["request"], first["step"], first["expected"] - first["reported"]) == (0, step, 1)
    assert f"engine.jsonl, line 1, step {step}: accepted" in capsys.readouterr().out
    widest = max(one["margin"] for one in acceptance("--tokens", path, *TREE, status=1)["differences"])
    assert acceptance("--tokens", path, *TREE, "--noise", widest)["reached"]
    assert acceptance("--tokens", path, *TREE, "--noise", 50, status=3)["reached"] is None


def test_a_near_tie_excuses_only_what_it_can_change_in_a_total(acceptance, correct, tmp_path):
    line = max(correct, key=lambda line: sum(line["accepted_per_step"]))
    steps, length = line["accepted_per_step"], len(line["output_ids"])
    path = write_lines(tmp_path / "engine.jsonl", [line | {"accepted_per_step": [0] * (length - 1)}])
    closest = min(one["margin"] for one in acceptance("--tokens", path, *TREE, status=1)["differences"])
    for accepted, status in ((sum(steps), 0), (0, 1)):
        write_lines(path, [line | {"accepted_per_step": None, "accepted": accepted}])
        result = acceptance("--tokens", path, *TREE, "--noise", closest, status=status)
        assert result["firm_steps"] < result["steps_reported"]


def test_near_ties_do_not_excuse_a_lower_total(acceptance, prompts, tmp_path, capsys):
    acceptance(*prompts, "--max-new-tokens", 48, "--ignore-eos", report="first")
    lines = [line | {"accepted_per_step": [0] * 47} for line in read_lines(tmp_path / "first/tokens.jsonl")]
    path = write_lines(tmp_path / "engine.jsonl", lines)
    widest = max(one["margin"] for one in acceptance("--tokens", path, status=1)["differences"])
    capsys.readouterr()
    result = acceptance("--tokens", path, "--noise", widest, status=1)
    assert all(one["near_tie"] for one in result["differences"])
    assert "further from the oracle's than near-ties explain" in capsys.readouterr().out


def test_counts_along_foreign_tokens_are_undecided(acceptance, tmp_path, capsys):
    line = {"input_ids": PROMPTS[0], "output_ids": [17, 99, 130, 12, 250], "accepted_per_step": [0] * 4}
    result = acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", [line]), status=3)
    assert (result["reached"], result["differences"]) == (None, [])
    printed = capsys.readouterr()
    assert "not this target's greedy ones" in printed.err and "in 1 request\n" in printed.out


def test_a_file_without_counts_says_that_it_judged_no_engine(acceptance, correct, tmp_path, capsys):
    line = correct[0] | {"accepted_per_step": None, "per_step_accepted": correct[0]["accepted_per_step"]}
    assert acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", [line]))["reached"] is None
    assert "No engine was judged" in capsys.readouterr().out


def test_a_users_folder_comes_before_a_bundled_model_of_its_name(acceptance, prompts, tmp_path, monkeypatch):
    shutil.copytree(MODELS / "eagle3", tmp_path / "eagle")
    monkeypatch.chdir(tmp_path)
    assert acceptance(*prompts, draft="eagle")["drafter"] == "eagle3"


def test_an_engine_may_stop_drafting_at_the_limit(acceptance, tmp_path):
    output = Oracle(MODELS / "dense").generate(Request("r", PROMPTS[0], 3, ignore_eos=True), None)
    for steps, status in (([1], 0), ([3], 0), ([0, 0], 1), ([4], 1)):
        line = {"input_ids": PROMPTS[0], "output_ids": output, "accepted_per_step": steps}
        acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", [line]), draft="dense", status=status)


class Server(Client):
    """The reference engine, which says that it grows trees, and shows as much of its acceptance as `shows` leaves."""

    adapter = ReferenceDriver()
    runs = Settings(topk=4)
    shows = staticmethod(lambda acceptance: acceptance)

    def describe(self):
        return replace(self.adapter.describe(), precision="float64")

    def tokenizer(self):
        return FolderTokenizer(Path(self.connection.model))

    def stated(self):
        return {"num_steps": 3, "topk": 4, "num_draft_tokens": 8}

    def generate(self, call):
        output = self.adapter.run(self.runs, Scenario.together(call.request)).outputs[call.request.id]
        return replace(output, acceptance=self.shows(output.acceptance))


SERVER = ("--engine", f"{__name__}:Server")
FIGURES = {
    "steps": lambda one: one,
    "histogram": lambda one: Acceptance(one.accepted, histogram=tuple(map(one.per_step.count, range(4)))),
    "total": lambda one: Acceptance(one.accepted),
}


@pytest.mark.parametrize("figure", FIGURES)
@pytest.mark.parametrize(("drafter", "status"), [("eagle", 0), ("draft_model", 1)])
def test_a_server_and_its_recording_are_judged(acceptance, prompts, tmp_path, monkeypatch, figure, drafter, status):
    monkeypatch.setattr(Server, "runs", replace(Server.runs, drafter=drafter))
    monkeypatch.setattr(Server, "shows", staticmethod(FIGURES[figure]))
    generate, takes = Server.generate, []

    def noted(server, call):
        output = generate(server, call)
        rows = (((0, 0.0),),) * len(output.tokens)
        takes.append(ScoredOutput(call.request, output.tokens, rows, output.acceptance, cold_rows=rows))
        return output

    monkeypatch.setattr(Server, "generate", noted)
    live = acceptance(*prompts, *SERVER, status=status)
    assert (live["accepted"]["least"] <= live["accepted"]["reported"] <= live["accepted"]["most"]) or status
    assert (live["reached"], live["shapes"][0]["topk"], live["noise"]) == (not status, 4, 0.001)
    recording = Recording(Server(None).describe(), Prompts(*[PROMPTS] * 4, 12), Noise(), tuple(takes))
    write_recording(recording, tmp_path / "old.json")
    recorded = acceptance("--recording", tmp_path / "old.json", *TREE, status=status)
    assert (recorded["differences"], recorded["shapes"]) == (live["differences"], live["shapes"])


def test_a_recording_opens_whatever_its_client_called_the_engine(tmp_path):
    rows = (((0, 0.0),),)
    takes = (ScoredOutput(Request("r", PROMPTS[0], 1), (5,), rows, None, rows),)
    info = replace(Server(None).describe(), version=1.5, model=None, identity={"layers": 2, "name": "\ud800"})
    write_recording(Recording(info, Prompts(*[PROMPTS] * 4, 12), Noise(), takes), tmp_path / "old.json")
    found = read_recording(tmp_path / "old.json").info
    assert (found.version, found.model, found.identity["layers"]) == ("1.5", "None", "2")


def test_a_histogram_shows_what_the_total_hides(acceptance, tmp_path):
    output = Oracle(MODELS / "dense").generate(Request("r", PROMPTS[0], 13, ignore_eos=True), None)
    for figure, status in (({"accepted": 9}, 0), ({"histogram": [0, 0, 0, 3]}, 0), ({"histogram": [0, 1, 1, 2]}, 1)):
        path = write_lines(tmp_path / "engine.jsonl", [{"input_ids": PROMPTS[0], "output_ids": output} | figure])
        acceptance("--tokens", path, draft="dense", status=status)


@pytest.mark.parametrize(
    ("shows", "flags", "status", "message"),
    [
        (lambda one: None, (), 3, "reported no acceptance"),
        (lambda one: replace(one, per_step=(3,) * 20), (), 1, "contradicts itself in request 0"),
        (None, ("--topk", 2), 2, "not the shape that was asked for"),
        (None, ("--topk", 2, "--topk", 4), 2, "a server runs one shape"),
    ],
)
def test_a_server_that_cannot_be_judged(acceptance, prompts, monkeypatch, capsys, shows, flags, status, message):
    monkeypatch.setattr(Server, "shows", staticmethod(shows))
    acceptance(*prompts, *SERVER, *flags, status=status)
    assert message in capsys.readouterr().err


def test_a_servers_shape_is_never_guessed(acceptance, prompts, monkeypatch, capsys):
    monkeypatch.setattr(Server, "stated", lambda server: {})
    acceptance(*prompts, *SERVER, status=2)
    assert "does not say how many steps it drafts" in capsys.readouterr().err
    assert acceptance(*prompts, *SERVER, *TREE)["reached"]


def test_a_server_with_another_kind_of_drafter_is_refused(acceptance, prompts, monkeypatch, capsys):
    monkeypatch.setattr(Server, "stated", lambda server: {"drafter": "eagle3"})
    acceptance(*prompts, *SERVER, *TREE, status=2)
    assert "drafts with eagle3, and --draft is of the kind eagle" in capsys.readouterr().err


def test_a_setting_that_changes_a_servers_acceptance_is_named(acceptance, prompts, monkeypatch, capsys):
    monkeypatch.setattr(Server, "acceptance_settings", lambda server: {"adaptive": True}, raising=False)
    acceptance(*prompts, *SERVER, status=3)
    assert "runs with adaptive=True, which changes its acceptance" in capsys.readouterr().err


def test_a_run_that_ends_without_a_result_leaves_no_earlier_one(acceptance, prompts, monkeypatch):
    assert acceptance(*prompts, *SERVER)["reached"]
    monkeypatch.setattr(Server, "shows", staticmethod(lambda one: replace(one, per_step=(3,) * 20)))
    assert acceptance(*prompts, *SERVER, status=1) is None


def test_given_tokens_are_verified(acceptance, correct, tmp_path, capsys):
    line = {"input_ids": correct[0]["input_ids"], "output_ids": correct[0]["output_ids"]}
    line["output_ids"][-1] ^= 1
    assert acceptance("--tokens", write_lines(tmp_path / "engine.jsonl", [line]))["tokens_not_greedy"] == 1
    assert "1 off the target's greedy choice" in capsys.readouterr().out


def test_what_cannot_fit_is_refused_before_loading(acceptance, prompts, monkeypatch, capsys):
    monkeypatch.setattr(capacity, "available", lambda device: 6 << 20)
    monkeypatch.setattr(Weights, "__getitem__", lambda weights, name: pytest.fail(f"{name} was loaded"))
    monkeypatch.setattr(counting, "generate_greedily", lambda *args: pytest.fail("the engine was started"))
    acceptance(*prompts, status=2)
    assert "cpu has 6 MiB; on given outputs the layers are streamed" in capsys.readouterr().err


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
        (("--engine", "openai"), "ngram", "cannot be held to its rule"),
        ((), "lora_a", "has no config.json"),
    ],
)
def test_bad_flags_are_refused(acceptance, prompts, capsys, flags, draft, message):
    acceptance(*prompts, *flags, draft=draft, status=2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [5],}', "not JSON"),
        ('{"input_ids": [5], "output_ids": []}', "must each hold a token"),
        ('{"input_ids": [5], "output_ids": [6.5]}', "output_ids[0] must be a whole number"),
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
