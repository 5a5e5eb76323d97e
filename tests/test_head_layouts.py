"""Draft heads as their projects publish them, in `run` and in `acceptance`. Each is an edited copy of a bundled one."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from test_oracle_drafters import (
    CHAIN,
    ROOTS,
    TOKENS,
    Naive,
    as_speculators,
    dflash_context,
    log_softmax,
    renamed,
    scored,
    target,
    variant,
)

from specparity.engine.errors import InputError
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.harness.cli import main
from specparity.harness.core.checkpoints import MODELS, locate
from specparity.harness.core.features import Feature
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Ledger
from specparity.harness.judging.by_oracle import reference_subject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.oracle import Oracle, drafter_kind
from specparity.harness.oracle.architecture import refuse_unreadable

DENSE = load_file(MODELS / "dense/model.safetensors")
EMBEDDING, LM_HEAD = DENSE["model.embed_tokens.weight"], DENSE["lm_head.weight"]
FULL, SLIDING = "full_attention", "sliding_attention"
MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 6, "use_sliding_window": True}
IDS = torch.arange(256)[torch.arange(256) % 8 != 3]
FEWER_TOKENS = {"lm_head.weight": LM_HEAD[IDS], "d2t": IDS - torch.arange(224), "t2d": torch.arange(256) % 8 != 3}
OWN_TABLES = {"embed_tokens.weight": EMBEDDING.roll(1, 0), "lm_head.weight": LM_HEAD.roll(1, 0)}


def plus(more):
    return lambda values: values | more


def less(*names):
    return lambda values: {name: value for name, value in values.items() if name not in names}


def norms(**sizes):
    return plus(
        {f"{name}.weight": torch.linspace(0.5, 1.5, size).roll(n) for n, (name, size) in enumerate(sizes.items())}
    )


FC_NORMS = norms(**{f"fc_norm.{n}": 128 for n in range(3)})


def specforge_dflash(nested=None, **top):
    def edit(config):
        own = {name: config.pop(name) for name in ("target_layer_ids", "mask_token_id")}
        return config | {"model_type": "qwen3", "block_size": 16, "dflash_config": own | (nested or {})} | top

    return edit


def speculators_dflash(layer=None, **top):
    def edit(config):
        own = {"aux_hidden_state_layer_ids": [n + 1 for n in config.pop("target_layer_ids")]}
        own |= {"mask_token_id": config.pop("mask_token_id"), "draft_vocab_size": 256, "sample_from_anchor": False}
        return {"speculators_model_type": "dflash", "transformer_layer_config": config | (layer or {})} | own | top

    return edit


def pickled(folder, shards=1):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = [f"pytorch_model-{n}-of-{shards}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    places = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def serve(draft, **settings):
    """Holds every draft and cached value of the engine to the oracle's, in float64."""
    options = Options(model=str(MODELS / "dense"), draft=str(draft), dtype="float64")
    scenario = Scenario.together(*(Request(str(size), TOKENS[:size], 8, ignore_eos=True) for size in (3, 14)))
    with closing(reference_subject(options)) as subject:
        trees = Feature.TREES in subject.driver.describe().features
        settings = replace(subject.settings, topk=2 if trees else 1, **settings)
        CaseRunner(subject, options).candidate(Ledger(), settings, scenario)


HEADS = {
    "eagle-speculators": (
        "eagle",
        as_speculators("eagle"),
        renamed(("layers.0.", "transformer."), ("fc.", "fusion_fc.")),
    ),
    "eagle-own-tables": ("eagle", None, plus(OWN_TABLES)),
    "eagle-prefixed": ("eagle", None, renamed(("", "model."))),
    "eagle-unused-window": ("eagle", plus({"sliding_window": 4}), None),
    "eagle3-speculators": ("eagle3", as_speculators("eagle3"), renamed(("midlayer.", "layers.0."))),
    "eagle3-window": ("eagle3", plus({"layer_types": [SLIDING], "sliding_window": 4}), None),
    "eagle3-norm-output": ("eagle3", plus({"norm_output": True}), norms(norm=128)),
    "eagle3-norm-before-fc": ("eagle3", plus({"norm_before_fc": True}), norms(input_norm=384)),
    "eagle3-fc-norm": ("eagle3", plus({"fc_norm": True}), FC_NORMS),
    "eagle3-nested-flags": (
        "eagle3",
        plus({"eagle_config": {"norm_before_residual": True, "norm_output": True, "fc_norm": True}}),
        FC_NORMS,
    ),
    "eagle3-targets-lm-head": ("eagle3", less("draft_vocab_size"), less("lm_head.weight", "d2t", "t2d")),
    "dflash-specforge": ("dflash", specforge_dflash(), None),
    "dflash-causal": ("dflash", specforge_dflash({"causal": True}), None),
    "dflash-mixed": ("dflash", specforge_dflash(**MIXED), None),
    "dflash-wide-window": ("dflash", specforge_dflash(**MIXED | {"sliding_window": 2048}, is_causal=False), None),
    "dflash-own-tables": ("dflash", None, plus(OWN_TABLES)),
    "dflash-speculators": ("dflash", speculators_dflash(MIXED, draft_vocab_size=224), plus(FEWER_TOKENS)),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_engine_drafts_as_the_oracle_does(tmp_path, name):
    kind, config, tensors = HEADS[name]
    assert drafter_kind(variant(kind, tmp_path, config, tensors)) == kind
    serve(tmp_path)


@pytest.mark.parametrize(("kind", "shards"), [("eagle", 1), ("eagle3", 2)])
def test_the_engine_reads_pickled_heads(tmp_path, kind, shards):
    serve(pickled(variant(kind, tmp_path), shards))


@pytest.mark.parametrize("settings", [{"tp": 2}, {"graphs": True}], ids=["ranks", "graphs"])
@pytest.mark.parametrize("name", ["eagle3-speculators", "eagle3-nested-flags", "dflash-speculators"])
def test_such_heads_run_on_ranks_and_in_graphs(tmp_path, name, settings):
    kind, config, tensors = HEADS[name]
    serve(variant(kind, tmp_path, config, tensors), **settings)


def test_a_qwen3_head_has_heads_of_128_by_default(tmp_path):
    sizes = {"model_type": "qwen3", "head_dim": None, "num_attention_heads": 2, "num_key_value_heads": 1}
    serve(variant("eagle3", tmp_path, plus(sizes)))


@pytest.mark.parametrize("config", [specforge_dflash(), speculators_dflash()], ids=["specforge", "speculators"])
def test_every_layout_of_dflash_drafts_the_same(tmp_path, config):
    oracle, question = Oracle(MODELS / "dense"), (TOKENS, None, ROOTS, CHAIN)
    bundled = oracle.drafter("dflash", MODELS / "dflash").trees(*question)
    assert oracle.drafter("dflash", variant("dflash", tmp_path, config)).trees(*question) == bundled


@pytest.mark.parametrize(
    ("config", "causal", "windows"),
    [
        (specforge_dflash(**MIXED), (True, False), (6, 99)),
        (specforge_dflash({"causal": True}), (True, True), (99, 99)),
        (specforge_dflash({"causal": True}, **MIXED, is_causal=False), (False, False), (6, 99)),
        (speculators_dflash(MIXED), (True, False), (6, 99)),
        (speculators_dflash(MIXED, sliding_window_non_causal=True), (False, False), (6, 99)),
    ],
)
def test_dflash_masks_and_vocabulary_equal_the_naive_ones(tmp_path, config, causal, windows):
    net, root, dense = Naive(MODELS / "dflash"), 9, target()[0]
    block = [dense.w["embed_tokens"][token] for token in (TOKENS[root], 1, 1, 1)]
    for layer, past in dflash_context(net, root).items():
        normed = list(enumerate((net.norm(f"layers.{layer}.input_layernorm", x) for x in block), root))
        slots = past + [net.slot(layer, x, at) for at, x in normed]
        seen = [slots[max(0, at + 1 - windows[layer]) : at + 1 if causal[layer] else None] for at, _ in normed]
        mixed = [net.attend(layer, x, at, own) for (at, x), own in zip(normed, seen, strict=True)]
        block = [net.finish(layer, x) for x in np.add(block, mixed)]
    rows = [log_softmax(dense.w["lm_head"][IDS] @ net.norm("norm", x)) for x in block[1:]]
    tokens, scores = IDS[np.argmax(rows, 1)].tolist(), np.max(rows, 1).cumsum()
    folder = variant("dflash", tmp_path, lambda old: config(old) | {"draft_vocab_size": 224}, plus(FEWER_TOKENS))
    (proposal,) = Oracle(MODELS / "dense").drafter("dflash", folder).trees(TOKENS, None, (root,), CHAIN)
    assert scored(proposal.tree) == pytest.approx({tuple(tokens[: n + 1]): scores[n] for n in range(3)}, abs=1e-10)


UNSUPPORTED = {
    "use_aux_hidden_state": ("eagle3", plus({"eagle_config": {"use_aux_hidden_state": False}}), less("fc.weight")),
    "layernorms": ("eagle", plus({"layernorms": True}), None),
    "dflash2": ("dflash", speculators_dflash(speculators_model_type="dflash2"), None),
    "sample_from_anchor": ("dflash", speculators_dflash(sample_from_anchor=True), None),
    "attention_value_scale": ("dflash", specforge_dflash({"attention_value_scale": 0.7}), None),
    "is_neox_style": ("dflash", plus({"is_neox_style": False}), None),
    "mask_token_id": ("dflash", less("mask_token_id"), None),
    "target_layer_ids": ("dflash", less("target_layer_ids"), None),
    "markov_head": ("dflash", None, norms(markov_head=128)),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_both_commands_call_an_unknown_layout_unsupported(tmp_path, capsys, cause):
    kind, config, tensors = UNSUPPORTED[cause]
    folder = variant(kind, tmp_path / "head", config, tensors)
    with pytest.raises(InputError, match=f"head.*{cause}.* not supported"):
        serve(folder)
    assert main(["acceptance", "--model=dense", f"--draft={folder}"]) == 2
    (line,) = capsys.readouterr().err.replace(str(folder), "").splitlines()
    assert cause in line
    assert "not supported" in line


def test_a_mask_embedding_beside_the_weights_is_refused(tmp_path):
    torch.save(EMBEDDING[0], variant("dflash", tmp_path) / "mask_embedding.pt")
    with pytest.raises(InputError, match=r"mask_embedding\.pt is not supported"):
        drafter_kind(tmp_path)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("eagle", plus({"num_hidden_layers": 2}), "2 layers, which the reference engine does not support"),
        ("dflash", specforge_dflash(**MIXED, is_causal=False), "does not support a window of 6"),
        ("dflash", plus({"target_layer_ids": [0, "2"]}), "target_layer_ids.* whole numbers"),
        ("dflash", speculators_dflash(aux_hidden_state_layer_ids=[1, "3"]), "aux_hidden_state_layer_ids.* whole num"),
        ("eagle3", plus({"eagle_aux_hidden_state_layer_ids": "1,2,3"}), "layer_ids.* whole numbers"),
    ],
)
def test_the_engine_says_what_it_cannot_run(tmp_path, kind, config, message):
    with pytest.raises(InputError, match=message):
        serve(variant(kind, tmp_path, config))


@pytest.mark.parametrize(
    ("content", "message"),
    [({"fc.weight": torch.nn.Linear(2, 2)}, "more than weights"), ([EMBEDDING], "tensors by name"), (None, "damaged")],
)
def test_the_engine_loads_only_named_tensors_from_a_pickle(tmp_path, content, message):
    file = pickled(variant("eagle", tmp_path)) / "pytorch_model.bin"
    if content:
        torch.save(content, file)
    else:
        file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=f"bin [^\n]*{message}[^\n]*$"):
        Checkpoint(tmp_path).stored("fc.weight", 128, 256)


@pytest.mark.parametrize(
    ("kind", "config", "refusal"),
    [
        ("dense", plus({"model_type": "gemma3", "num_hidden_layers": 26}), '"gemma3" is not supported'),
        ("dense", lambda config: {"model_type": "gpt2", "n_layer": 12}, '"gpt2" is not supported'),
        ("dense", plus({"quantization_config": {"bits": 4}}), "quantization_config.* is not supported"),
        ("dense", plus({"num_hidden_layers": 32}), None),
        ("eagle3", plus({"model_type": "eagle"}), None),
        ("eagle3", as_speculators("eagle3"), None),
    ],
)
def test_a_hub_model_is_refused_before_its_weights_come(tmp_path, monkeypatch, kind, config, refusal):
    hub, cache = variant(kind, tmp_path / "hub", config), tmp_path / "cache"
    cache.mkdir()

    def download(name, allow_patterns, ignore_patterns=()):
        for pattern in allow_patterns:
            for file in hub.glob(pattern):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            locate("some/model", refuse_unreadable)
    else:
        assert locate("some/model", refuse_unreadable) == cache
    assert (cache / "model.safetensors").exists() == (refusal is None)
