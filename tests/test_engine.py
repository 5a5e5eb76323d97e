"""The engine against transformers, and what the suites cannot see of it."""

import pytest
import torch
import transformers

from specparity.engine.engine import Engine
from specparity.engine.graphs.recorded import _NoHostReads
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.trace import Launched, Settled
from specparity.harness import Automaton, Request, Sampling, Scenario, Settings
from specparity.harness.core.checkpoints import MODELS, locate
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.prompts import FolderTokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
}


def generated(folder, prompt, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return tuple(
        model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_transformers(tmp_path, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, num_key_value_heads=2, eos_token_id=2, **SIZES, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.dim() == 1), 0.3)
    model.save_pretrained(tmp_path)
    prompt = tuple(range(5, 17))
    settings = Settings(drafter="draft_model", topk=2, dtype="float32")
    output = ReferenceDriver(tmp_path, tmp_path).run(settings, Scenario.together(Request("r", prompt, 16))).outputs["r"]
    assert output.tokens == generated(tmp_path, prompt, 16)
    assert len(set(output.tokens)) > 2 and output.acceptance.accepted


@pytest.mark.live
def test_real_checkpoints_give_transformers_tokens():
    target, draft = locate("HuggingFaceTB/SmolLM2-360M-Instruct"), locate("HuggingFaceTB/SmolLM2-135M")
    prompts = [
        FolderTokenizer(target).encode(text) for text in ("The river ran past the mill and", "def mean(values):")
    ]
    scenario = Scenario.together(*(Request(str(n), prompt, 16) for n, prompt in enumerate(prompts)))
    run = ReferenceDriver(target, draft).run(Settings(drafter="draft_model", topk=4, dtype="float32"), scenario)
    assert [output.tokens for output in run.outputs.values()] == [generated(target, prompt, 16) for prompt in prompts]


@pytest.mark.parametrize(("overlap", "order"), [(False, "L1 S1 L2 S2 L3 S3"), (True, "L1 L2 S1 L3 S2 L4")])
def test_overlap_launches_before_it_settles(overlap, order):
    trace = ReferenceDriver().run(Settings(overlap=overlap), Scenario.together(Request("r", (5, 6), 20))).trace
    events = [
        f"{type(event).__name__[0]}{event.step}" for event in trace.events if isinstance(event, Launched | Settled)
    ]
    assert " ".join(events[:6]) == order


def test_without_a_trace_the_output_is_the_same():
    settings, request = Settings(topk=4, graphs=True, graph_sizes=(1,), max_model_len=32), Request("r", (5, 6), 20)
    engine = Engine(settings, Checkpoint(MODELS / "dense"), Checkpoint(MODELS / "eagle"))
    engine.submit(request)
    while engine.busy:
        engine.step()
    assert engine.recorder.trace is None
    assert engine.output("r") == ReferenceDriver().run(settings, Scenario.together(request)).outputs["r"]


def test_a_launch_reads_nothing_on_the_host(monkeypatch):
    def guarded(engine, plan, launch=Engine.launch):
        with _NoHostReads():
            return launch(engine, plan)

    monkeypatch.setattr(Engine, "launch", guarded)
    sampling = Sampling(1.0, top_k=9, repetition_penalty=1.2, seed=0)
    request = Request("r", (5, 6), 8, sampling=sampling, logprobs=2, constraint=Automaton((((7, 0), (8, 0)),)))
    run = ReferenceDriver().run(Settings(target="hybrid", topk=4, overlap=True), Scenario.together(request))
    assert len(run.outputs["r"].tokens) == 8


def test_a_grammar_library_fills_the_protocol():
    class Alternating:
        def start(self):
            return "low"

        def allowed(self, state):
            return dict.fromkeys(range(10, 20), "high") if state == "low" else dict.fromkeys(range(200, 210), "low")

    request = Request("r", (5, 6), 12, constraint=Automaton.of(Alternating()))
    tokens = ReferenceDriver().run(Settings(topk=4), Scenario.together(request)).outputs["r"].tokens
    assert [token // 10 for token in tokens] == [1, 20] * 6
