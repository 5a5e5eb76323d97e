"""The oracle's target against transformers and peft, and its scores against the rules of a request."""

import json
import math
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specparity.engine.constraints import Automaton
from specparity.engine.errors import InputError
from specparity.engine.requests import Request, Sampling
from specparity.engine.settings import TARGETS
from specparity.harness.checks.numbers import sampling_distribution
from specparity.harness.core.checkpoints import MODELS
from specparity.harness.oracle import Oracle
from specparity.harness.oracle.memo import Memo
from specparity.harness.oracle.routing import top_k

TOKENS = tuple(random.Random(0).choices(range(3, 64), k=24))
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16}),
    "llama_linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", {"sliding_window": 5}),
    "qwen2_sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral_full": ("mistral", {"sliding_window": None}),
    "ministral": (
        "ministral",
        {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def random_model(folder, family, options, **saving):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | options))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder, **saving)
    return model.eval()


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def dense():
    return Oracle(MODELS / "dense", adapters=MODELS)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_transformers(tmp_path, name):
    model = random_model(tmp_path, *FAMILIES[name], max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    for dtype in ("float64", "float32"):
        logits = Oracle(tmp_path, dtype).read(TOKENS).logits
        assert logits.dtype == dtype
        np.testing.assert_allclose(logits, logits_of(model), atol=2e-5)


@pytest.mark.parametrize("name", ["llama3", "qwen2_sliding"])
def test_configs_of_transformers_4_read_the_same(tmp_path, name):
    model = random_model(tmp_path, *FAMILIES[name])
    rope = dict(model.config.rope_parameters)
    edit(
        tmp_path / "config.json",
        rope_parameters=None,
        rope_theta=rope.pop("rope_theta"),
        rope_scaling=rope,
        layer_types=None,
    )
    np.testing.assert_allclose(Oracle(tmp_path).read(TOKENS).logits, logits_of(model), atol=2e-5)


def test_a_qwen3_config_without_head_dim_reads_as_in_transformers(tmp_path):
    model = random_model(tmp_path, "qwen3", {})
    edit(tmp_path / "config.json", head_dim=None)
    np.testing.assert_allclose(Oracle(tmp_path).read(TOKENS).logits, logits_of(model), atol=2e-5)


@pytest.mark.parametrize("name", ["dense", "window"])
def test_bundled_logits_and_kv_equal_transformers(name):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=torch.float32)
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS]))
    reading = Oracle(MODELS / name).read(TOKENS)
    np.testing.assert_allclose(reading.logits, theirs.logits[0], atol=2e-4)
    layer = theirs.past_key_values.layers[2]
    np.testing.assert_allclose(reading.kv[2], torch.cat((layer.keys, layer.values)).transpose(1, 2), atol=2e-4)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_lora_equals_peft(tmp_path, use_rslora):
    peft = pytest.importorskip("peft")
    model = random_model(tmp_path / "base", "qwen2", {})
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", use_rslora=use_rslora, init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    oracle = Oracle(tmp_path / "base", adapters=tmp_path)
    for source in ("lora", str(tmp_path / "lora")):
        np.testing.assert_allclose(oracle.read(TOKENS, source).logits, logits_of(adapted), atol=2e-5)
    assert np.abs(oracle.read(TOKENS).logits - logits_of(adapted)).max() > 0.1


@pytest.mark.parametrize("name", TARGETS)
def test_generating_with_a_cache_agrees_with_one_pass(name):
    oracle, request = Oracle(MODELS / name, adapters=MODELS), Request("r", TOKENS[:3], 20, ignore_eos=True)
    output = oracle.generate(request, "lora_b")
    assert tuple(oracle.read(request.prompt + output, "lora_b").logits[2:-1].argmax(1)) == output
    assert tuple(oracle.score(request, output, "lora_b").ids[:, 0]) == output


def test_generation_ends_at_an_eos_of_either_config(tmp_path, dense):
    request = Request("r", TOKENS, 8, ignore_eos=True)
    output = dense.generate(request, None)
    folder = shutil.copytree(MODELS / "dense", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [output[4]]}))
    oracle = Oracle(folder)
    assert set(oracle.eos_tokens) == {2, output[4]}
    assert oracle.generate(replace(request, ignore_eos=False), None) == output[:5]
    assert oracle.generate(request, None) == output


def test_penalties_count_what_the_request_says(dense):
    sampling = Sampling(repetition_penalty=1.5, frequency_penalty=0.3, presence_penalty=0.7)
    request, output = Request("r", TOKENS, 6, sampling=sampling), (200, 201, 200, TOKENS[0], 9)
    logits = dense.read(TOKENS + output[:-1]).logits[-1].copy()
    raw = logits - np.logaddexp.reduce(logits)
    for token in {*TOKENS, *output[:-1]}:
        logits[token] = logits[token] / 1.5 if logits[token] > 0 else logits[token] * 1.5
    logits[[200, 201, TOKENS[0]]] -= (1.3, 1.0, 1.0)
    scores = dense.score(request, output, None)
    np.testing.assert_allclose(scores.logprobs[-1], (logits - np.logaddexp.reduce(logits))[scores.ids[-1]])
    np.testing.assert_allclose(scores.raw[-1], raw[scores.ids[-1]])
    assert (np.diff(scores.logprobs) <= 0).all()
    greedy = dense.generate(request, None)
    assert tuple(dense.score(request, greedy, None).ids[:, 0]) == greedy


def test_a_constraint_forbids_tokens_by_state(dense):
    request = Request("r", TOKENS, 4, constraint=Automaton((((10, 1), (11, 1)), ((12, 0),))))
    output = dense.generate(request, None)
    scores = dense.score(request, output, None)
    allowed = [set(ids[np.isfinite(row)]) for ids, row in zip(scores.ids, scores.logprobs, strict=True)]
    assert allowed == [{10, 11}, {12}] * 2
    assert tuple(scores.ids[:, 0]) == output
    assert np.isfinite(scores.raw).all()


def test_a_large_vocabulary_is_cut_to_its_best(tmp_path):
    model = random_model(tmp_path, "llama", {"vocab_size": 1100})
    scores = Oracle(tmp_path).score(Request("r", TOKENS[:20], 4), TOKENS[20:], None)
    best = torch.tensor(logits_of(model)[19:-1]).log_softmax(1).topk(256)
    np.testing.assert_allclose(scores.logprobs, best.values, atol=2e-5)
    assert (scores.ids[:, :8] == best.indices[:, :8].numpy()).all()


def test_forced_routing_is_followed_and_priced():
    oracle = Oracle(MODELS / "moe")
    own = oracle.read(TOKENS)
    same = oracle.read(TOKENS, routing=own.routing[:10])
    assert (same.logits == own.logits).all()
    assert not same.routing_regret.any()
    assert (own.routing_margin > 0).all()
    row = own.routing[12]
    others = tuple(sorted({0, 1, 2, 3} - set(row[-2:])))
    forced = oracle.read(TOKENS, routing=(*own.routing[:12], row[:-2] + others))
    assert forced.routing[12][-2:] == others
    assert forced.routing_regret.nonzero()[0].tolist() == [12]
    assert own.routing_margin[12] <= forced.routing_regret[12] < math.inf
    assert (forced.logits != own.logits).any(1).nonzero()[0].tolist() == [12]


@pytest.mark.parametrize(
    "damage",
    [
        lambda row: (row[0], row[0], *row[2:]),
        lambda row: (row[0], 4, *row[2:]),
        lambda row: (*row[:9], 13, *row[10:]),
        lambda row: (*row[:9], -1, *row[10:]),
        lambda row: row[:-1],
    ],
    ids=["twice", "no_such_expert", "later_position", "too_few", "short_row"],
)
def test_impossible_routing_has_infinite_regret(damage):
    oracle = Oracle(MODELS / "moe")
    own = oracle.read(TOKENS)
    forced = oracle.read(TOKENS, routing=(*own.routing[:12], damage(own.routing[12])))
    assert np.isinf(forced.routing_regret).nonzero()[0].tolist() == [12]
    assert (forced.logits == own.logits).all()


def test_a_cut_breaks_ties_towards_the_lowest():
    columns, lead = top_k(torch.tensor([[1.0, 3, 1, 1], [0, 5, 2, 4]]), 2)
    assert (columns.tolist(), lead.tolist()) == ([[0, 1], [1, 3]], [0, 2])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 1, 0, 0, 0]),
        (Sampling(temperature=1), [0.2, 0.5, 0.2, 0.1, 0]),
        (Sampling(temperature=0.5), [4 / 34, 25 / 34, 4 / 34, 1 / 34, 0]),
        (Sampling(temperature=1, top_k=2), [0, 5 / 7, 2 / 7, 0, 0]),
        (Sampling(temperature=1, top_p=0.6), [0, 5 / 7, 2 / 7, 0, 0]),
        (Sampling(temperature=1, top_k=2, top_p=0.6), [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_distribution(sampling, expected):
    logprobs, ids = np.array([[*np.log([0.2, 0.5, 0.2, 0.1]), -np.inf]]), np.array([[9, 4, 7, 1, -1]])
    np.testing.assert_allclose(sampling_distribution(logprobs, ids, sampling)[0], expected)


def test_memoized_results_cannot_be_changed(dense):
    scores = dense.score(Request("r", TOKENS, 2), (5, 6), None)
    assert dense.score(Request("other", TOKENS, 9), (5, 6), None) is scores
    with pytest.raises(ValueError, match="read-only"):
        scores.logprobs[0, 0] = 0


def test_the_memo_forgets_what_was_used_longest_ago():
    memo = Memo(megabytes=2)
    for key in "abac":
        if not memo.get(key):
            memo.put(key, key, 1 << 20)
    assert [memo.get(key) for key in "abc"] == ["a", None, "c"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, 'model_type="unheard_of" is not supported'),
        ({"model_type": "qwen2"}, "no tensor layers.0.self_attn.q_proj.bias"),
        ({"quantization_config": {"quant_method": "awq"}}, 'quant_method="awq" is not supported'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "128"}, 'hidden_size="128" must be a whole number'),
        ({"intermediate_size": 64}, r"has shape \(\d+, \d+\), and"),
        ({"num_hidden_layers": 3}, r"tensor model.layers.3\S+ is not supported"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"layer_types": ["linear_attention"] * 4}, "layer_types"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, changes, message):
    folder = shutil.copytree(MODELS / "dense", tmp_path / "model")
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        Oracle(folder)


def poison(path):
    tensors = load_file(path)
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * math.nan}, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda path: path.unlink(), "has no config.json"),
        ("config.json", lambda path: path.write_text("{"), "cannot be read as JSON"),
        ("model.safetensors", lambda path: path.unlink(), "has no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged or incomplete"),
        ("model.safetensors", lambda path: path.rename(path.with_name("pytorch_model.bin")), "damaged"),
        ("model.safetensors", poison, "model.norm.weight holds NaN"),
    ],
)
def test_a_damaged_checkpoint_is_refused_in_one_line(tmp_path, name, damage, message):
    folder = shutil.copytree(MODELS / "dense", tmp_path / "model")
    damage(folder / name)
    with pytest.raises(InputError, match=message) as refusal:
        Oracle(folder).read(TOKENS)
    assert "\n" not in str(refusal.value)


def test_bad_requests_and_adapters_are_refused(tmp_path, dense):
    with pytest.raises(InputError, match="token 256 is outside"):
        dense.read((5, 256))
    with pytest.raises(InputError, match="no generation option min_p"):
        dense.score(Request("r", TOKENS, 1, options=(("min_p", "0.1"),)), (5,), None)
    with pytest.raises(InputError, match="'nothing' is not a folder"):
        dense.read(TOKENS, "nothing")
    folder = shutil.copytree(MODELS / "lora_a", tmp_path / "lora")
    edit(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        dense.read(TOKENS, str(folder))


@pytest.mark.parametrize("name", ["dense", "window"])
def test_attention_in_pieces_equals_attention_at_once(name, monkeypatch):
    tokens = tuple(range(3, 60))
    whole = Oracle(MODELS / name).read(tokens).logits
    monkeypatch.setattr("specparity.harness.oracle.decoder.ROWS_AT_ONCE", 10)
    np.testing.assert_allclose(Oracle(MODELS / name).read(tokens).logits, whole, atol=1e-11)


@pytest.mark.parametrize("listed", [4, 3])
def test_top_p_may_come_before_top_k(listed):
    logprobs, ids = np.log([[0.2, 0.5, 0.2, 0.1][:listed]]), np.array([[9, 4, 7, 1][:listed]])
    shares = sampling_distribution(logprobs, ids, Sampling(temperature=1, top_k=2, top_p=0.53), top_p_first=True)
    np.testing.assert_allclose(shares[0], [0, 5 / 7, 2 / 7, 0][:listed])
