"""Bad input gets one line that names the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specparity.engine.errors import InputError
from specparity.harness import Automaton, LoadAdapter, Request, Sampling, Scenario, Settings, Submit, cli
from specparity.harness.adapters.reference import ReferenceAdapter
from specparity.harness.checkpoints import MODELS

BRIEF = Scenario.together(Request("r", (5, 6, 7), 4))


def refusal(action):
    with pytest.raises(InputError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"topk": 0}, "topk=0"),
        ({"page_size": 1.5}, "page_size=1.5"),
        ({"drafter": "medusa"}, "drafter='medusa' is not one of eagle"),
        ({"num_draft_tokens": 9}, "give only 4 nodes"),
        ({"topk": 4, "num_draft_tokens": 3}, "cannot hold the root"),
        ({"drafter": "pard", "topk": 2}, "chains only"),
        ({"backend": "triton"}, "no float64"),
        ({"backend": "triton", "dtype": "float32"}, "needs device=cuda"),
        ({"max_num_batched_tokens": 8}, "32 rows of a full step"),
        ({"max_num_batched_tokens": 40, "max_model_len": 64}, "needs a chunk_size"),
        ({"max_model_len": 1 << 19}, "above the model's limit"),
        ({"graph_sizes": (0, 2)}, "graph_sizes"),
        ({"attention": "nowhere:kernel"}, "names no module:function"),
    ],
)
def test_impossible_settings(fields, cause):
    assert cause in refusal(lambda: ReferenceAdapter().run(Settings(**fields), BRIEF))


@pytest.mark.parametrize(
    ("settings", "fields", "cause"),
    [
        ({"max_model_len": 16}, {"prompt": (5,) * 16}, "can never fit: its 16 tokens"),
        ({"max_total_tokens": 16}, {"prompt": (5,) * 16}, "can never fit: it needs 27 target pages of 16"),
        ({}, {"prompt": (5, 256)}, "outside the vocabulary"),
        ({}, {"prompt": ()}, "empty prompt"),
        ({}, {"adapter": "a"}, "not loaded"),
        ({}, {"logprobs": 300}, "more logprobs"),
        ({}, {"constraint": Automaton((((999, 0),),))}, "outside the vocabulary"),
    ],
)
def test_impossible_requests(settings, fields, cause):
    def play():
        request = Request(**{"id": "r", "prompt": (5,), "max_new_tokens": 4, **fields})
        ReferenceAdapter().run(Settings(**settings), Scenario.together(request))

    assert cause in refusal(play)


def test_impossible_sampling_and_grammar():
    assert "top_p=0" in refusal(lambda: Sampling(top_p=0))
    assert "allows no token" in refusal(lambda: Automaton(((),)))


def edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def edit_tensor(change):
    def edit(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors, "model.norm.weight")
        save_file(tensors, folder / "model.safetensors")

    return edit


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:200])


DAMAGE = {
    "is damaged": truncate("model.safetensors"),
    "config.json": truncate("config.json"),
    "no .safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "lacks the tensor model.norm.weight": edit_tensor(dict.pop),
    "holds NaN": edit_tensor(lambda tensors, name: tensors[name].fill_(torch.nan)),
    "has shape": edit_config(intermediate_size=64),
    "is a gpt2 model": edit_config(model_type="gpt2"),
    "rope_type=yarn": edit_config(rope_parameters={"rope_type": "yarn"}),
    "lacks hidden_size": edit_config(hidden_size=None),
    "tokenizer": truncate("tokenizer.json"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_checkpoints(tmp_path, cause):
    folder = shutil.copytree(MODELS / "dense", tmp_path / "model")
    DAMAGE[cause](folder)
    assert cause in refusal(lambda: ReferenceAdapter(folder).run(Settings(drafter=None), BRIEF))


def test_an_adapter_that_does_not_fit():
    scenario = Scenario((LoadAdapter("a", "lora_a"), Submit(Request("r", (5,), 2, "a"))))
    assert "above max_lora_rank=4" in refusal(lambda: ReferenceAdapter().run(Settings(max_lora_rank=4), scenario))


@pytest.mark.parametrize("cause", ["is damaged", "config.json", "tokenizer", "unknown checkpoint"])
def test_the_command_line_says_it_in_one_line(tmp_path, capsys, cause):
    folder = tmp_path / "model"
    if cause in DAMAGE:
        DAMAGE[cause](shutil.copytree(MODELS / "dense", folder))
    assert cli.main(["run", "--model", str(folder)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause.split()[0] in line and str(folder) in line
