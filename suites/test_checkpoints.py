"""A checkpoint is read as its family means it, or refused with its cause. Each is an edited copy of a bundled one."""

import json
import math
from functools import partial

from specparity.harness import Evidence, LoadAdapter, Request, Scenario, Submit, matrix

BRIEF = Scenario.together(Request("r", (5, 6, 7), 2))
QKV = ("q_proj", "k_proj", "v_proj")
LLAMA3 = {"factor": 8, "low_freq_factor": 2, "high_freq_factor": 5, "original_max_position_embeddings": 100}


def modules(tensors, *names):
    return {key.removesuffix(".weight"): tensors[key] for key in tensors if key.split(".")[-2] in names}


def biased(*names):
    return lambda tensors: tensors | {f"{key}.bias": one[:, 0] for key, one in modules(tensors, *names).items()}


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def head_norms(tensors, size=64):
    parts = modules(tensors, "q_proj", "k_proj").items()
    return tensors | {key.replace("_proj", "_norm.weight"): 1 + one[:size, 0] for key, one in parts}


def two_heads(tensors):
    queries = {f"{key}.weight": one[:128] for key, one in modules(tensors, "q_proj").items()}
    return tensors | queries | {f"{key}.weight": one[:, :128] for key, one in modules(tensors, "o_proj").items()}


def odd_heads(tensors):
    """Nine of size 16 over three, so that no count is a power of two."""
    rows = {"q_proj": 144, "k_proj": 48, "v_proj": 48}
    cut = {f"{key}.weight": one[: rows[key.rpartition(".")[2]]] for key, one in modules(tensors, *QKV).items()}
    return tensors | cut | {f"{key}.weight": one[:, :144] for key, one in modules(tensors, "o_proj").items()}


def whole_vocabulary(tensors):
    """With an embedding of its own, and its layer under the name that speculators gives it."""
    head = tensors["lm_head.weight"].new_zeros(256, 128)
    head[tensors["t2d"].bool()] = tensors["lm_head.weight"]
    head[~tensors["t2d"].bool()] = -head[tensors["t2d"].bool()][:32]
    renamed = {key.replace("midlayer", "layers.0"): one for key, one in tensors.items() if key not in ("d2t", "t2d")}
    return renamed | {"lm_head.weight": head, "embed_tokens.weight": head.flip(0)}


def input_norms(tensors):
    """One over all the tapped states, and one for each of the three."""
    gains = 1 + tensors["fc.weight"][:2]
    each = {f"fc_norm.{number}.weight": one.clone() for number, one in enumerate(gains[1].chunk(3))}
    return tensors | each | {"input_norm.weight": gains[0].clone()}


def wider_vocabulary(tensors):
    """44 more tokens, all of them unlikely."""
    names = [key for key in tensors if key.endswith(("embed_tokens.weight", "lm_head.weight"))]
    tables = {key: tensors[key].repeat(2, 1)[:300].clone() for key in names}
    tables["lm_head.weight"][256:] /= 100
    return tensors | tables


UNSTATED = ("hidden_act", "rms_norm_eps", "rope_theta", "tie_word_embeddings", "head_dim", "num_key_value_heads")
WINDOW = {"sliding_window": 9}
TARGETS = {
    "defaults": (two_heads, {"num_attention_heads": 2, **dict.fromkeys(UNSTATED)}),
    "odd-heads": (odd_heads, {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}),
    "llama3": (without("lm_head.weight"), {"tie_word_embeddings": True, "rope_scaling": {"type": "llama3", **LLAMA3}}),
    "mistral": (dict, {"model_type": "mistral", "rope_parameters": {"rope_theta": 5000.0}, **WINDOW}),
    "qwen2": (biased(*QKV), {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2, **WINDOW}),
    "qwen3": (head_norms, {"model_type": "qwen3", "use_sliding_window": False, "rms_norm_eps": 1e-3, **WINDOW}),
    "qwen3-defaults": (
        partial(head_norms, size=128),  # Qwen3's head size, unless it states another
        {"model_type": "qwen3", "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": None},
    ),
}
TAPS = "eagle_aux_hidden_state_layer_ids"
HEADS = {
    "nested-taps": (dict, {TAPS: None, "eagle_config": {TAPS: [0, 1, 3]}}),
    "default-taps": (dict, {TAPS: None, "norm_before_residual": True}),
    "whole-vocabulary": (whole_vocabulary, {TAPS: [0, 2, 3], "draft_vocab_size": None}),
    "more-norms": (input_norms, {"fc_norm": True, "eagle_config": {"norm_before_fc": True, "norm_output": True}}),
    "sliding": (dict, {"layer_types": ["sliding_attention"], **WINDOW}),
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
BLOCKS = {
    "sliding": {**MIXED, **WINDOW},
    "outermost-taps": {"target_layer_ids": [0, 3]},
    "causal": {"dflash_config": {"causal": True, "mask_token_id": None}},
    "not-causal": {**MIXED, "sliding_window": 200, "sliding_window_non_causal": True},
    "speculators": {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [1, 3], "target_layer_ids": None},
}


@matrix(family=list(TARGETS))
def test_targets(serve, edited, workloads, family):
    """The model drafts for itself. A second EOS comes from its generation_config.json."""
    tensors, config = TARGETS[family]
    model, prompt = edited("dense", tensors, **config), workloads.prompts.long[0][:20]
    scenario = Scenario.together(Request("r", prompt, 8, ignore_eos=True))
    (output,) = serve(scenario, model, model).outputs.values()
    ending = edited("dense", tensors, **config)
    (ending / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, output.tokens[2]]}), "utf-8")
    serve(Scenario.together(Request("r", prompt, 8)), ending, drafter=None)


def test_shards_add_each_bias_once(serve, edited, workloads):
    """The model has one KV head, which both shards must repeat."""

    def tensors(whole):
        kv = {f"{key}.weight": one[:64] for key, one in modules(whole, "k_proj", "v_proj").items()}
        return biased(*QKV, "o_proj", "gate_proj", "up_proj", "down_proj")(whole | kv)

    model = edited("dense", tensors, attention_bias=True, mlp_bias=True, num_key_value_heads=1)
    serve(Scenario.together(Request("r", workloads.prompts.short[0], 3)), model, drafter=None, tp=2)


@matrix(head=list(HEADS))
def test_eagle3_heads(serve, edited, workloads, head):
    tensors, config = HEADS[head]
    scenario = workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:3], 0.3))
    serve(scenario, edited("dense"), edited("eagle3", tensors, **config), topk=4)


@matrix(head=list(BLOCKS))
def test_dflash_heads(serve, edited, workloads, head):
    scenario = workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:2], 0.3))
    serve(scenario, edited("dense"), edited("dflash", **BLOCKS[head]))


def test_a_vocabulary_wider_than_a_byte(serve, edited, workloads):
    target = edited("dense", wider_vocabulary, vocab_size=300)
    config = {TAPS: [0, 2, 3], "vocab_size": 300, "draft_vocab_size": 300}
    head = edited("eagle3", lambda tensors: wider_vocabulary(whole_vocabulary(tensors)), **config)
    serve(workloads.scenario(workloads.requests("r", workloads.prompts.repetitive[:2], 0.3)), target, head, topk=4)


def test_adapters(serve, edited, require, workloads):
    """Three at once with scales of their own, one of them with a lower rank than its slot has room for."""

    def lower(tensors):
        return {key: one[:5] if "lora_A" in key else one[:, :5] for key, one in tensors.items()}

    folders = {
        "stabilized": edited("lora_a", lower, r=5, lora_alpha=3, use_rslora=True),
        "plain": edited("lora_b", lora_alpha=11, use_rslora=None),
        "third": edited("lora_a"),
    }
    prompt = workloads.prompts.repetitive[0]
    loads = [LoadAdapter(name, str(folder)) for name, folder in folders.items()]
    requests = [Submit(Request(name or "base", prompt, 10, name)) for name in (*folders, None)]
    serve(Scenario((*loads, *requests)), max_lora_rank=11, max_loras=3)
    require(Evidence.ADAPTER_CHANGED_OUTPUT)


def test_damaged_targets(serve, refused, edited):
    def refuses(cause, model):
        with refused(cause):
            serve(BRIEF, model, drafter=None)

    for cause, config in {
        "has shape [256, 128], not [64, 128]": {"intermediate_size": 64},
        "has shape [256, 128], not [300, 128]": {"intermediate_size": 300},
        "is a gpt2 model": {"model_type": "gpt2"},
        "hidden_act=gelu": {"hidden_act": "gelu"},
        "hidden_act=swish": {"hidden_act": "swish"},
        "sets quantization_config": {"quantization_config": {"bits": 4}},
        "rope_type=yarn": {"rope_parameters": {"rope_type": "yarn"}},
        "lacks high_freq_factor, low_freq_factor": {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
        "lacks hidden_size": {"hidden_size": None},
        "hidden_size=0": {"hidden_size": 0},
        "hidden_size=128.0": {"hidden_size": 128.0},
        "is not 4 of": {"layer_types": ["full_attention"] * 5},
        "is not 5 of": {"num_hidden_layers": 5, "layer_types": ["full_attention"] * 4},
        "is not 1 of": {"num_hidden_layers": 1, "layer_types": ["mamba"]},
    }.items():
        refuses(cause, edited("dense", **config))
    norm = "model.norm.weight"
    refuses(f"lacks the tensor {norm}", edited("dense", without(norm)))
    refuses("holds NaN", edited("dense", lambda tensors: tensors | {norm: tensors[norm] * math.nan}))
    for name, cause in {
        "model.safetensors": "is damaged",
        "tokenizer.json": "is damaged",
        "config.json": "read",
    }.items():
        file = edited("dense") / name
        file.write_bytes(file.read_bytes()[:200])
        refuses(cause, file.parent)
    (file := edited("dense") / "tokenizer.json").unlink()
    serve(BRIEF, file.parent, drafter=None)
    with refused("has stop strings, but the model no tokenizer"):
        serve(Scenario.together(Request("r", (5,), 2, stop_strings=("a",))), file.parent, drafter=None)
    (file := edited("dense") / "model.safetensors").unlink()
    refuses("no .safetensors", file.parent)


def test_drafters_and_adapters_that_do_not_fit(serve, refused, edited):
    def shifted(offset):
        return lambda tensors: tensors | {"d2t": tensors["d2t"] + offset(tensors["t2d"].nonzero())}

    target = edited("dense")
    for cause, draft in [
        ("a draft head must have one", edited("eagle", num_hidden_layers=2)),
        ("reads layers (1, 2, 5) of only 4", edited("eagle3", **{TAPS: [1, 2, 5]})),
        ("reads layers (-1, 2, 3) of only 4", edited("eagle3", **{TAPS: [-1, 2, 3]})),
        ("leads outside the target's vocabulary", edited("eagle3", shifted(lambda ids: 256 - ids.max()))),
        ("leads outside the target's vocabulary", edited("eagle3", shifted(lambda ids: -1 - ids.min()))),
        ("reads a layer that the target lacks", edited("dflash", target_layer_ids=[0, 4])),
        ("a window of 2 in a layer that is not causal", edited("dflash", is_causal=False, sliding_window=2, **MIXED)),
        ("reads a layer that the target lacks", edited("dflash", target_layer_ids=[-2, 2])),
        ("is not a list of whole numbers", edited("dflash", target_layer_ids=[0, "2"])),
        ("mask_token_id=256", edited("dflash", mask_token_id=256)),
        ("has recurrent layers", edited("hybrid")),
    ]:
        with refused(cause):
            serve(BRIEF, target, draft)
    stray = {"base_model.model.lm_head.lora_A.weight"}
    for cause, adapter in [
        ("sets use_dora", edited("lora_a", use_dora=True)),
        (
            "fits no projection",
            edited("lora_a", lambda tensors: tensors | dict(zip(stray, tensors.values(), strict=False))),
        ),
    ]:
        with refused(cause):
            serve(Scenario((LoadAdapter("a", str(adapter)), *BRIEF.events)), drafter=None)
