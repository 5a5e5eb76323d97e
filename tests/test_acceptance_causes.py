"""A failing `specparity acceptance` names what the engine is known to do otherwise with such a head."""

import json
from dataclasses import replace

import pytest
import torch
from test_acceptance import PROMPTS, write_lines
from test_head_layouts import EMBEDDING, MIXED, OWN_TABLES, less, norms, plus, specforge_dflash, speculators_dflash
from test_oracle_drafters import as_specforge, as_speculators, variant

from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.cli import main
from specparity.harness.clients.client import Client
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.drivers.reference.driver import ReferenceDriver
from specparity.harness.oracle import drafter_kind
from specparity.harness.prompts import FolderTokenizer

LAYERS = "eagle_aux_hidden_state_layer_ids"
BIAS = plus({"fc.bias": torch.linspace(-3, 3, 128)})
SKEWED = norms(**{"midlayer.hidden_norm": 128})


class Engine(Client):
    """The reference engine under another's name, with whatever head that engine makes of the user's files."""

    name, head = "", None

    def describe(self):
        return replace(ReferenceDriver().describe(), name=self.name, precision="float64")

    def tokenizer(self):
        return FolderTokenizer(MODELS / "dense")

    def generate(self, call):
        adapter, settings = ReferenceDriver(MODELS / "dense", self.head), Settings(drafter=drafter_kind(self.head))
        return adapter.run(settings, Scenario.together(call.request)).outputs[call.request.id]


@pytest.fixture
def judged(tmp_path, monkeypatch, capsys):
    """The exit status, and the causes, which the text and acceptance.json must both give."""

    def run(head, engine=None, runs=None, flags=()):
        if engine:
            monkeypatch.setattr(Engine, "name", engine)
            monkeypatch.setattr(Engine, "head", runs)
            prompts = write_lines(tmp_path / "prompts.jsonl", ({"input_ids": prompt} for prompt in PROMPTS))
            flags = (f"--engine={__name__}:Engine", f"--prompts={prompts}", "--max-new-tokens=24", "--ignore-eos")
        status = main(
            ["acceptance", "--model=dense", f"--draft={head}", "--num-steps=3", f"--report={tmp_path}", *flags]
        )
        causes = json.loads((tmp_path / "acceptance.json").read_text())["likely_causes"]
        lines = capsys.readouterr().out.splitlines()
        assert [line.removeprefix("Likely cause").strip() for line in lines if line.startswith("Likely")] == causes
        return status, causes

    return run


def both(config):
    return config | as_specforge(dict(config))


@pytest.mark.parametrize(
    ("engine", "kind", "stored", "run", "words"),
    [
        ("vllm", "eagle", (None, BIAS), (), "vLLM drops"),
        ("sglang", "eagle", (None, less("fc.bias")), (None, BIAS), "random"),
        ("vllm", "eagle3", (as_specforge,), (less(LAYERS),), "vLLM reads the default layers"),
        ("sglang", "eagle3", (), (less(LAYERS),), "SGLang reads the default layers"),
        ("sglang", "eagle", (None, plus({"embed_tokens.weight": EMBEDDING.roll(1, 0)})), (), "embedding"),
        ("sglang", "eagle", (None, plus({"lm_head.weight": OWN_TABLES["lm_head.weight"]})), (), "lm_head"),
        ("vllm", "eagle3", (as_speculators("eagle3"), SKEWED), (plus({"norm_before_residual": True}), SKEWED), "true"),
        ("sglang", "eagle3", (lambda c: both(c) | {"norm_before_residual": True}, SKEWED), (None, SKEWED), "residual"),
        ("vllm", "eagle3", (plus({"eagle_config": {"norm_output": True}}), norms(norm=128)), (less(LAYERS),), "top"),
        (
            "vllm",
            "dflash",
            (speculators_dflash(sliding_window_non_causal=False),),
            (specforge_dflash(**MIXED),),
            "causal",
        ),
    ],
)
def test_the_cause_is_named_and_excuses_nothing(judged, tmp_path, engine, kind, stored, run, words):
    head, runs = variant(kind, tmp_path / "stored", *stored), variant(kind, tmp_path / "run", *run)
    status, (cause,) = judged(head, engine, runs)
    assert status == 1
    assert words in cause
    assert judged(head, engine, head) == (0, [])
    assert judged(head, "llamacpp", runs) == (1, [])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("kind", "config", "tensors"),
    [
        ("eagle", None, plus({"embed_tokens.weight": EMBEDDING.half()})),
        ("eagle3", both, None),
        ("eagle3", plus({LAYERS: [2, 2, 1]}), None),
        ("dflash", speculators_dflash(sliding_window_non_causal=True), None),
        ("draft_model", None, None),
    ],
)
def test_a_head_that_the_engine_reads_rightly_is_not_blamed(judged, tmp_path, engine, kind, config, tensors):
    assert judged(variant(kind, tmp_path / "head", config, tensors), engine, MODELS / "dense") == (1, [])


def test_a_file_of_tokens_may_be_from_any_engine(judged, tmp_path):
    head = variant("eagle", tmp_path / "head", None, lambda tensors: BIAS(tensors) | OWN_TABLES)
    judged(head, "vllm", head)
    lines = [json.loads(line) | {"accepted": 17} for line in (tmp_path / "tokens.jsonl").read_text().splitlines()]
    status, causes = judged(head, flags=[f"--tokens={write_lines(tmp_path / 'vllm.jsonl', lines)}"])
    assert (status, ["vLLM" in cause for cause in causes]) == (1, [True, False, False])
