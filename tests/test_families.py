"""The oracle on transformers' model code, the heads in their public layouts, and `specparity models --family`."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_oracle_targets import TOKENS, edit, logits_of, random_model
from transformers.modeling_layers import MtpModel

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.settings import TreeShape
from specparity.harness import Evidence, Output, Scenario
from specparity.harness.checks.judge import judge
from specparity.harness.clients.trace_file import TraceReader
from specparity.harness.commands.models import write_ready
from specparity.harness.core import checkpoints
from specparity.harness.core.checkpoints import FAMILIES, MODELS
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Failure, NotExercised
from specparity.harness.drivers.served.config import load_config
from specparity.harness.drivers.served.driver import with_probed
from specparity.harness.drivers.served.probing import fitted
from specparity.harness.judging.by_oracle import served_subject
from specparity.harness.oracle import Oracle, drafter_kind
from specparity.harness.oracle.drafters.inner_mtp import head_weights
from specparity.harness.oracle.transformers_target import cache_keyword
from specparity.harness.prompts.tiny import random_prompt
from tools.families import measure

SEQUENCE = random_prompt(1, 30)
"""Longer than the families' window."""
STEPS = 3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
OTHERS = {
    "gpt2": ("gpt2", {"bos_token_id": 1, "eos_token_id": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granite", {"logits_scaling": 4.0}),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    "qwen3_next": ("qwen3_next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder(family):
        if not (root / family).exists():
            write_ready(root / family, family)
        return root / family

    return folder


def draft_folder(folder, kind):
    return folder / (kind if (folder / kind).exists() else "target")


def chain(folder, kind, conventions=(), tokens=SEQUENCE):
    """The oracle's drafts after the last token, and the logprob of each."""
    drafter = Oracle(folder / "target", "float32").drafter(kind, draft_folder(folder, kind), frozenset(conventions))
    tree = drafter.trees(tokens, None, (len(tokens) - 1,), TreeShape.of(STEPS, 1))[0].tree
    return list(tree.tokens[1:]), np.diff(tree.scores)


def assert_same_chain(ours, logits):
    best = torch.stack(logits).log_softmax(1).max(1)
    assert ours[0] == best.indices.tolist()
    np.testing.assert_allclose(ours[1], best.values, atol=1e-4)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def acceptance(project, model, *flags, count=3):
    lines = (json.dumps({"input_ids": [3 + n, 9, 20 + 2 * n][: 1 + n % 3]}) for n in range(count))
    (project.root / "prompts.jsonl").write_text("\n".join(lines))
    common = ("--prompts=prompts.jsonl", "--max-new-tokens=24", "--ignore-eos", "--report=out")
    return project.cli("acceptance", "--model", model, *common, *flags)


@pytest.mark.parametrize("name", OTHERS)
def test_any_causal_model_is_a_target(tmp_path, name):
    model, oracle = random_model(tmp_path, *OTHERS[name]), Oracle(tmp_path, "float32")
    np.testing.assert_allclose(oracle.read(TOKENS).logits, logits_of(model), atol=1e-4)
    output = oracle.generate(Request("r", TOKENS, 8, ignore_eos=True), None)
    assert output == tuple(logits_of(model, TOKENS + output).argmax(1)[len(TOKENS) - 1 : -1])


def test_both_kinds_of_target_give_the_same_states_and_kv(tmp_path):
    """YaRN with a factor of 1 changes no number, and only transformers reads it."""
    folder = shutil.copytree(MODELS / "window", tmp_path / "model")
    edit(
        folder / "config.json",
        rope_scaling={"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 4096},
    )
    own, theirs = Oracle(MODELS / "window"), Oracle(folder)
    assert type(own.target) is not type(theirs.target)
    np.testing.assert_allclose(theirs.read(SEQUENCE).kv, own.read(SEQUENCE).kv, atol=1e-4)
    for one, other in zip(*(one.target.read(SEQUENCE, None, None).states for one in (own, theirs)), strict=True):
        np.testing.assert_allclose(other, one, atol=1e-4)


def test_a_quantized_target_is_dequantized(tmp_path):
    model, tensors = random_model(tmp_path, "llama", {}), {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        tensors[name] = weight
        if name.endswith("_proj.weight"):
            tensors[name] = (weight * 8).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((weight.shape[0] // 16, weight.shape[1] // 16), 1 / 8)
            model.get_parameter(name).data = tensors[name].float() / 8
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    np.testing.assert_allclose(Oracle(tmp_path, "float32").read(TOKENS).logits, logits_of(model), atol=1e-4)


def test_a_missing_tensor_is_not_left_random(tmp_path):
    random_model(tmp_path, *OTHERS["gemma2"])
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"has no tensor model.layers.1.mlp.up_proj.weight"):
        Oracle(tmp_path, "float32").read(TOKENS)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_an_appended_mtp_head_drafts_as_transformers_does(made, family):
    target, folder = load(made(family) / "target"), made(family)
    head = MtpModel(target, 1).requires_grad_(False)
    stored = head_weights(Oracle(folder / "target", "float32").target.decoder)

    def tensor(name):
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name in stored:
            return stored[name]
        parts = ("gate", "up") if "gate_up" in name else ("down",)
        return torch.stack(
            [torch.cat([stored[f"mlp.experts.{n}.{one}_proj.weight"] for one in parts]) for n in range(8)]
        )

    head.layers[0].load_state_dict({name: tensor(name) for name in head.layers[0].state_dict()})
    tokens, logits = torch.tensor([SEQUENCE]), []
    hidden = target.model(tokens[:, :-1]).last_hidden_state
    for _ in range(STEPS):
        states = head.forward_layer(0, hidden, torch.arange(hidden.shape[1])[None], None, input_ids=tokens[:, 1:])
        logits.append(target.lm_head(states[0, -1]))
        tokens, hidden = torch.cat((tokens, logits[-1].argmax().view(1, 1)), 1), torch.cat((hidden, states[:, -1:]), 1)
    assert_same_chain(chain(folder, "mtp"), logits)


@pytest.mark.parametrize("ordered", [False, True])
def test_gemmas_assistant_drafts_as_transformers_does(made, tmp_path, ordered):
    folder = shutil.copytree(made("gemma4"), tmp_path / "gemma")
    if ordered:
        torch.manual_seed(0)
        added = {
            "masked_embedding.centroids.weight": torch.randn(16, 128),
            "masked_embedding.token_ordering": torch.randperm(256),
        }
        save_file(
            load_file(folder / "mtp/model.safetensors") | added, folder / "mtp/model.safetensors", {"format": "pt"}
        )
        edit(folder / "mtp/config.json", use_ordered_embeddings=True, num_centroids=16, centroid_intermediate_top_k=4)
    target, assistant, tokens = load(folder / "target"), load(folder / "mtp"), torch.tensor([SEQUENCE])
    seen = target.model(tokens[:, :-1], return_shared_kv_states=True, use_cache=False)
    token, hidden, logits = tokens[:, -1:], seen.last_hidden_state[:, -1:], []
    for _ in range(STEPS):
        joined = torch.cat((target.get_input_embeddings()(token), hidden), 2)
        root = torch.tensor([[len(SEQUENCE) - 1]])
        output = assistant(inputs_embeds=joined, position_ids=root, shared_kv_states=seen.shared_kv_states)
        token, hidden = output.logits.argmax(2), output.last_hidden_state
        logits.append(output.logits[0, 0])
    assert drafter_kind(folder / "mtp") == "mtp"
    assert_same_chain(chain(folder, "mtp"), logits)


@pytest.mark.parametrize(
    ("family", "convention", "matters"),
    [
        ("glm4_moe", "blank_first_embedding", True),
        ("qwen3_5", "blank_first_embedding", False),
        ("gemma4", "query_before_root", True),
    ],
)
def test_an_engines_convention_changes_only_the_heads_that_it_is_about(made, family, convention, matters):
    makers, engines = (chain(made(family), "mtp", one, SEQUENCE[:5])[1] for one in ((), (convention,)))
    assert np.allclose(makers, engines, atol=1e-4) != matters


def test_dsparks_markov_head_follows_each_draft(made, tmp_path):
    folder = shutil.copytree(made("qwen3"), tmp_path / "qwen3")
    tensors = load_file(folder / "dspark/model.safetensors")
    # Only the bias counts, and it names the token after the last.
    tensors |= {
        "markov_head.markov_w1.weight": torch.eye(256),
        "markov_head.markov_w2.weight": 99 * torch.eye(256).roll(1, 0),
    }
    save_file(tensors, folder / "dspark/model.safetensors")
    edit(folder / "dspark/config.json", markov_rank=256)
    assert drafter_kind(folder / "dspark") == "dspark"
    assert chain(folder, "dspark")[0] == [SEQUENCE[-1] + step for step in (1, 2, 3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_sensitive(made, family):
    folder = made(family)
    for row in measure(folder / "target", {kind: draft_folder(folder, kind) for kind in FAMILIES[family]}, 8).values():
        assert row["cycles"] == 0 and min(row["wrong KV entry"], row.get("wrong state", 1)) >= 0.75
        assert row["four"] >= 0.15 and row["wrong hidden"] < row["first"] - 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_acceptance_reads_a_family(project, made, family):
    for kind in FAMILIES[family]:
        draft = [f"--draft={made(family) / kind}"] if (made(family) / kind).exists() else []
        result = acceptance(project, made(family) / "target", *draft)
        found = json.loads((project.root / "out/acceptance.json").read_text())
        low, high = found["shapes"][0]["accept_length_interval"]
        assert (result.status, found["drafter"], found["drafter_unrelated"]) == (0, kind, False)
        assert 1 < low <= found["shapes"][0]["accept_length"] <= high and "95% interval" in result.out
        assert not any("the oracle" in origin for origin in found["generated_by"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_configurations_name_cases_and_files_that_exist(project, made, family):
    for path in made(family).glob("*.toml"):
        if "waivers" not in path.name:
            config = load_config(Options(config=path))
            words = config.candidate.command.render(config.settings)
            assert "target" in words and config.settings.drafter in FAMILIES[family]
            assert all(json.loads(word) for word in words if word.startswith("{") and word != "{port}")
    listed = [project.cli("list", f"--config={made(family) / engine}.toml") for engine in ("sglang", "vllm")]
    assert all(one.status == 0 and "test_states.py" in one.out for one in listed)


def test_qwen3_nexts_head_is_found_though_its_config_states_none(project):
    folder = project.root / "model"
    random_model(folder, *OTHERS["qwen3_next"])
    tensors = load_file(folder / "model.safetensors")
    assert acceptance(project, folder).status == 2
    head = {
        name.replace("model.layers.1.", "mtp.layers.0."): one.clone()
        for name, one in tensors.items()
        if "layers.1." in name
    }
    head |= {f"mtp.{name}.weight": torch.zeros(32) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    save_file(tensors | head | {"mtp.fc.weight": torch.eye(32, 64)}, folder / "model.safetensors", {"format": "pt"})
    result = acceptance(project, folder, "--topk=2")
    assert result.status == 0 and "(mtp)" in result.out


def test_the_text_model_of_a_multimodal_checkpoint_is_read(made, tmp_path):
    source, folder = made("qwen3_5") / "target", tmp_path / "target"
    folder.mkdir()
    text = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    tensors = {
        name.replace("model.", "model.language_model."): one
        for name, one in load_file(source / "model.safetensors").items()
    }
    save_file(
        tensors | {"model.visual.pos_embed.weight": torch.zeros(2, 2)}, folder / "model.safetensors", {"format": "pt"}
    )
    assert chain(tmp_path, "mtp")[0] == chain(made("qwen3_5"), "mtp")[0] and Oracle(folder).eos_tokens == (2,)


def test_a_target_that_is_named_as_its_drafter_drafts_with_its_head(project, made):
    target = made("glm4_moe") / "target"
    assert "(mtp)" in acceptance(project, target, f"--draft={target}").out


def test_given_counts_are_judged_under_the_engines_convention(project, made):
    models = ("--model", made("gemma4") / "target", "--draft", made("gemma4") / "mtp")
    acceptance(project, *models[1:], "--head-convention=query_before_root", count=8)
    steps = json.loads((project.root / "out/acceptance.json").read_text())["shapes"][0]["requests"]
    lines = map(json.loads, (project.root / "out/tokens.jsonl").read_text().splitlines())
    (project.root / "engine.jsonl").write_text(
        "\n".join(json.dumps(one | own) for one, own in zip(lines, steps, strict=True))
    )
    given = ("acceptance", *models, "--tokens=engine.jsonl")
    assert [project.cli(*given, *flags).status for flags in ((), ("--head-convention=query_before_root",))] == [1, 0]


def test_a_drafter_of_another_target_is_called_unrelated(project, made):
    result = acceptance(project, made("qwen3_moe") / "target", "--draft=eagle3", count=6)
    assert result.status == 0 and "as good as unrelated" in result.out


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "unheard_of"}, ["--draft=ngram"], 'model_type="unheard_of" is not supported'),
        ({"model_type": "gemma2", "quantization_config": {"quant_method": "gptq"}}, ["--draft=ngram"], '"gptq" is not'),
        ({"model_type": "gemma2"}, [], "states no MTP head"),
        (
            {"model_type": "phi3", "rope_scaling": {"type": "longrope"}},
            ["--draft=ngram"],
            '"longrope" is not supported',
        ),
        ({"model_type": "deepseek_v3", "num_nextn_predict_layers": 1, "index_topk": 8}, [], "sparse attention"),
    ],
)
def test_what_cannot_be_read_is_refused_before_its_weights_are_downloaded(project, monkeypatch, config, flags, cause):
    (project.root / "config.json").write_text(json.dumps(config))
    asked = []
    monkeypatch.setattr(checkpoints, "_download", lambda name, *patterns: asked.extend(patterns) or Path.cwd())
    result = acceptance(project, "someone/model", *flags)
    assert result.status == 2 and cause in result.err and "*.safetensors" not in asked


@pytest.mark.parametrize("flaw", ["", "rejected", "absent", "misshapen"])
def test_a_probed_recurrent_state_is_that_of_the_committed_tokens(made, flaw):
    """The states come from transformers' decoding, token by token. One that holds a rejected draft must fail."""
    folder = made("qwen3_5")
    subject = served_subject(load_config(Options(config=folder / "sglang-cpu.toml")))
    settings, request = subject.settings.as_plain(), Request("r", SEQUENCE[:5], 6, ignore_eos=True)
    tokens = subject.oracle(settings).generate(request, None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.float32)
    cache = model(torch.tensor([request.prompt]), use_cache=True).past_key_values
    records = [{"event": "prefilled", "step": 1, "request": "r", "start": 0, "end": 5}]
    for n, (root, bonus) in enumerate(pairwise(tokens)):
        for token in (root, 7) if (flaw, n) == ("rejected", 2) else (root,):
            model(torch.tensor([[token]]), **{cache_keyword(model): cache}, use_cache=True)
        state = torch.cat([cache.layers[layer].recurrent_states[0] for layer in (0, 2)]).mT.tolist()
        state = {"absent": None, "misshapen": state[:1]}.get(flaw, state)
        step = {"root": 5 + n, "tokens": [root], "parents": [-1], "path": [0], "committed": [bonus], "state": state}
        records.append({"event": "decoded", "step": 2 + n, "request": "r", **step})
    played = Run(settings, Scenario.together(request), {"r": Output(tokens, "length")})
    played = with_probed(played, fitted(TraceReader().read(records), played, {"r": "r"}))
    with closing(subject):
        if flaw == "rejected":
            with pytest.raises(Failure, match=r"compact: the recurrent state is not the oracle's .*step 4"):
                judge(subject, played)
        elif flaw == "misshapen":
            with pytest.raises(NotExercised, match="have the shape"):
                judge(subject, played)
            with pytest.raises(Failure):
                judge(subject, replace(played, outputs={"r": Output((*tokens[:-1], tokens[0]), "length")}))
        else:
            run = judge(subject, played)
            assert (run.evidence[Evidence.STATES], run.unseen) == ((0, {"recurrent states"}) if flaw else (2, set()))
