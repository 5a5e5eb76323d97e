"""The bundled models have the properties that the checks lean on, and other libraries can load them."""

import string
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from specparity import golden
from specparity.golden.recipe import measure
from specparity.golden.recipe.__main__ import main as make
from specparity.golden.recipe.checkpoint import Checkpoint
from specparity.golden.recipe.forward import merged, run
from specparity.golden.recipe.measure import DRAFTERS, PROMPT_LENGTH, TARGETS

MODELS = Path(golden.__file__).parent / "models"
ADAPTERS = ("lora_a", "lora_b", "lora_repeat")
TEXT = "The quick brown fox , who can't jump,  ate 12 (!) of them.\nSo be it."


def load(name):
    return Checkpoint.load(MODELS / name)


@cache
def sample(target, adapter=None):
    model = merged(load(target), load(adapter)) if adapter else load(target)
    return measure.sample(model, requests=6, new_tokens=28)


@cache
def accepted(drafter):
    return measure.accepted(drafter, load(drafter), sample("dense"))


def share(flags):
    return flags.float().mean().item()


def changed(sequences, model, tokens=None):
    """The share of greedy choices after the prompt that another model, or another past, changes."""
    logits = run(model, sequences.tokens if tokens is None else tokens).logits
    return share((logits.argmax(-1) != sequences.seen.logits.argmax(-1))[:, PROMPT_LENGTH:])


def test_the_recipe_makes_the_bundled_files(tmp_path):
    make([str(tmp_path)])
    files = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("*/*"))
    assert files == sorted(path.relative_to(MODELS) for path in MODELS.glob("*/*"))
    assert sum((MODELS / file).stat().st_size for file in files) < 25e6
    for folder in tmp_path.iterdir():
        made, bundled = Checkpoint.load(folder), load(folder.name)
        assert made.config == bundled.config
        # Another CPU's last float32 bit can round to the neighbouring bfloat16 value.
        torch.testing.assert_close(made.weights, bundled.weights, rtol=2**-7, atol=1e-5)


def test_the_recipe_refuses_an_unknown_name(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        make([str(tmp_path), "dense", "medusa"])
    assert "no model is named 'medusa'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_do_not_cycle_and_depend_on_the_start_of_the_prompt(target):
    sequences = sample(target)
    assert measure.distinct_share(sequences).min() >= 0.8
    tokens = sequences.tokens.clone()
    tokens[:, :4] = tokens[:, :4].roll(1, 0)
    assert changed(sequences, load(target), tokens) > 0.1


@pytest.mark.parametrize("size", [11, 13])
def test_the_edge_of_the_window_matters(size):
    model = load("window")
    assert changed(sample("window"), replace(model, config=model.config | {"sliding_window": size})) > 0.02


@pytest.mark.parametrize(
    ("target", "tensor"),
    [
        ("moe", "1.mlp.gate"),
        ("moe", "3.mlp.gate"),
        ("moe", "2.self_attn.indexer"),
        ("hybrid", "1.linear_attn.conv"),
        ("hybrid", "3.linear_attn.conv"),
    ],
)
def test_special_layers_matter(target, tensor):
    model = load(target)
    model.weights[f"model.layers.{tensor}.weight"].neg_()
    assert changed(sample(target), model) > 0.05


@pytest.mark.parametrize("layer", [1, 3])
def test_the_recurrent_state_matters(layer):
    model = load("hybrid")
    decay_rows = model.weights[f"model.layers.{layer}.linear_attn.in_proj.weight"][-4:-2]
    decay_rows[:, 0] = -100  # channel 0 is constant, so every token now forgets the whole state
    assert changed(sample("hybrid"), model) > 0.05


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_change_the_output(adapter):
    assert changed(sample("dense"), merged(load("dense"), load(adapter))) > 0.1


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafters_are_often_right_and_often_wrong(drafter):
    assert 0.4 < share(accepted(drafter) > 0) < 0.75
    assert accepted(drafter).max() >= (2 if drafter in ("pard", "dflash") else 3)


@pytest.mark.parametrize("drafter", ["eagle", "eagle3", "mtp", "dflash"])
def test_a_wrong_hidden_state_lowers_acceptance(drafter):
    misled = measure.accepted(drafter, load(drafter), measure.with_wrong_states(sample("dense")))
    assert share(misled > 0) < 0.6 * share(accepted(drafter) > 0)


@pytest.mark.parametrize("target", TARGETS)
def test_lora_repeat_suits_ngram_lookup(target):
    sequences = sample(target, "lora_repeat")
    counts = measure.accepted_by_lookup(sequences)
    assert set(counts.tolist()) == {0, 1, 2, 3}
    assert 0.2 < share(counts > 0) < 0.7
    assert all(len(output.unique()) >= 3 for output in sequences.tokens[:, PROMPT_LENGTH:])


def test_the_tokenizer_covers_ascii_and_decodes_by_concatenation():
    tokenizer = Tokenizer.from_file(str(MODELS / "dense" / "tokenizer.json"))
    pieces = [tokenizer.decode([token]) for token in range(256)]
    assert tokenizer.get_vocab_size() == 256
    assert pieces[:3] == ["", "", ""]
    assert {len(piece) for piece in pieces[3:]} == {1, 2, 3, 4}
    assert tokenizer.decode(list(range(256))) == "".join(pieces)
    text = TEXT + string.ascii_letters + string.digits + string.punctuation
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("name", [*TARGETS, "draft_model", "pard"])
def test_transformers_loads_the_tokenizer(name):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS / name)
    ids = Tokenizer.from_file(str(MODELS / "dense" / "tokenizer.json")).encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.decode(ids) == TEXT
    assert (len(tokenizer), tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id) == (256, 0, 1, 2)


@pytest.mark.parametrize(
    ("name", "adapter"),
    [(name, None) for name in ("dense", "window", "draft_model", "pard")] + [("dense", name) for name in ADAPTERS],
)
def test_transformers_and_peft_give_the_same_logits(name, adapter):
    transformers = pytest.importorskip("transformers")
    ours = load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=torch.float32)
    if adapter:
        ours = merged(ours, load(adapter))
        theirs = pytest.importorskip("peft").PeftModel.from_pretrained(theirs, MODELS / adapter)
    tokens = sample("dense").tokens
    torch.testing.assert_close(theirs(tokens).logits, run(ours, tokens).logits, rtol=0, atol=1e-3)
