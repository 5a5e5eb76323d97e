"""Each family's decoder layer and config.json."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from specparity.golden.families import parts
from specparity.golden.families.orbit import reading, writing
from specparity.golden.families.parts import EXPERT_MLP, EXPERTS, Builder
from specparity.golden.recipe.layout import HEAD_DIM, HEADS, LAYERS, ROPE_THETA, WIDTH

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW = 16
Layer = Callable[[Builder, str, int, float], None]
"""Writes the layer with this name, index and gain. An MTP head's layer has the index after the target's last."""


@dataclass(frozen=True)
class Blueprint:
    architecture: str
    layer: Layer
    gain: float
    """How loudly its layers vote. It is set so that about four tokens in five follow the orbit."""
    config: dict[str, Any] = field(default_factory=dict)
    width: int = WIDTH
    centred: bool = False
    embedding_scale: float = 1.0


def _alternating(kind: str) -> list[str]:
    return [kind, FULL] * (LAYERS // 2)


def _qwen3(b: Builder, at: str, index: int, gain: float) -> None:
    b.attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm"), gain)
    b.mlp(f"{at}.mlp", b.norm(f"{at}.post_attention_layernorm"), gain)


def _qwen3_moe(b: Builder, at: str, index: int, gain: float) -> None:
    b.attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm"), gain)
    b.experts(f"{at}.mlp", b.norm(f"{at}.post_attention_layernorm"), gain, index)


def _qwen3_5(b: Builder, at: str, index: int, gain: float) -> None:
    norm = b.norm(f"{at}.input_layernorm")
    if index < LAYERS and _alternating(LINEAR)[index] == LINEAR:
        b.delta_net(f"{at}.linear_attn", norm, gain)
    else:
        b.attention(f"{at}.self_attn", norm, gain, gated=True)
    b.mlp(f"{at}.mlp", b.norm(f"{at}.post_attention_layernorm"), gain)


def _shared_and_routed(b: Builder, at: str, index: int, gain: float) -> None:
    norm = b.norm(f"{at}.post_attention_layernorm")
    if index == 0:
        b.mlp(f"{at}.mlp", norm, gain)
        return
    b.experts(f"{at}.mlp", norm, gain / _ROUTED["routed_scaling_factor"], index)
    b.weights[f"{at}.mlp.gate.e_score_correction_bias"] = 0.02 * b.draw.normal(EXPERTS)
    b.mlp(f"{at}.mlp.shared_experts", norm, 0.7 * gain, EXPERT_MLP)


def _glm4_moe(b: Builder, at: str, index: int, gain: float) -> None:
    b.attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm"), gain)
    _shared_and_routed(b, at, index, gain)


def _deepseek_v3(b: Builder, at: str, index: int, gain: float) -> None:
    b.latent_attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm"), gain)
    _shared_and_routed(b, at, index, gain)


def gemma4_layer(b: Builder, at: str, index: int, gain: float) -> None:
    """Gemma norms each branch's output, so those norms carry the gain. It does not scale attention's scores."""
    b.attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm"), 1)
    b.weights[f"{at}.self_attn.q_norm.weight"] /= HEAD_DIM**0.5
    b.norm(f"{at}.post_attention_layernorm", gain=gain)
    b.mlp(f"{at}.mlp", b.norm(f"{at}.pre_feedforward_layernorm"), 1)
    b.norm(f"{at}.post_feedforward_layernorm", gain=gain / 2)
    b.weights[f"{at}.layer_scalar"] = torch.tensor([1 - index / 32])


def _gpt_oss(b: Builder, at: str, index: int, gain: float) -> None:
    b.attention(f"{at}.self_attn", b.norm(f"{at}.input_layernorm", gain=1), gain, head_norms=False)
    b.weights[f"{at}.self_attn.sinks"] = 2 + b.draw.normal(HEADS)
    for name in "qkv":
        rows = len(b.weights[f"{at}.self_attn.{name}_proj.weight"])
        b.weights[f"{at}.self_attn.{name}_proj.bias"] = 0.1 * b.draw.normal(rows)
    b.weights[f"{at}.self_attn.o_proj.bias"] = writing(b.draw, b.width, 1, 0.02)[:, 0]
    norm, experts = b.norm(f"{at}.post_attention_layernorm"), range(EXPERTS)
    b.router(f"{at}.mlp.router", norm, index)
    b.weights |= {
        f"{at}.mlp.router.bias": 0.05 * b.draw.normal(EXPERTS),
        f"{at}.mlp.experts.gate_up_proj": torch.stack(
            [(reading(b.draw, 2 * EXPERT_MLP, b.width, 1) / norm).T for _ in experts]
        ),
        f"{at}.mlp.experts.gate_up_proj_bias": 0.1 * b.draw.normal(EXPERTS, 2 * EXPERT_MLP),
        f"{at}.mlp.experts.down_proj": torch.stack(
            [writing(b.draw, b.width, EXPERT_MLP, 0.6 * gain).T for _ in experts]
        ),
        f"{at}.mlp.experts.down_proj_bias": writing(b.draw, b.width, EXPERTS, 0.05).T,
    }


_TOP_TWO = {"num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_MLP, "norm_topk_prob": True}
_ROUTED: dict[str, Any] = _TOP_TWO | {
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 32.0, "beta_slow": 1.0}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": ROPE_THETA}
BLUEPRINTS = {
    "qwen3_5": Blueprint(
        "Qwen3_5ForCausalLM",
        _qwen3_5,
        0.47,
        {
            "model_type": "qwen3_5_text",
            "layer_types": _alternating(LINEAR),
            "full_attention_interval": 2,
            "attn_output_gate": True,
            "linear_conv_kernel_dim": parts.CONV_KERNEL,
            "linear_num_key_heads": parts.STATE_HEADS // 2,
            "linear_num_value_heads": parts.STATE_HEADS,
            "linear_key_head_dim": parts.STATE_DIM,
            "linear_value_head_dim": parts.STATE_DIM,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "rope_parameters": _PLAIN_ROPE
            | {"partial_rotary_factor": 0.25, "mrope_interleaved": True, "mrope_section": [3, 3, 2]},
        },
        centred=True,
    ),
    "deepseek_v3": Blueprint(
        "DeepseekV3ForCausalLM",
        _deepseek_v3,
        0.4,
        _ROUTED
        | {
            "model_type": "deepseek_v3",
            "head_dim": None,
            "num_key_value_heads": HEADS,
            "q_lora_rank": parts.LATENT,
            "kv_lora_rank": parts.LATENT,
            "qk_rope_head_dim": parts.ROTARY,
            "qk_nope_head_dim": parts.PLAIN,
            "v_head_dim": parts.PLAIN,
            "moe_layer_freq": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "rope_scaling": _YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
        },
        width=512,  # SGLang's fused kernel for this head takes no less.
    ),
    "glm4_moe": Blueprint(
        "Glm4MoeForCausalLM",
        _glm4_moe,
        0.45,
        _ROUTED | {"model_type": "glm4_moe", "partial_rotary_factor": 0.5, "use_qk_norm": True},
    ),
    "qwen3": Blueprint("Qwen3ForCausalLM", _qwen3, 0.45, {"model_type": "qwen3"}),
    "qwen3_moe": Blueprint(
        "Qwen3MoeForCausalLM", _qwen3_moe, 0.45, _TOP_TWO | {"model_type": "qwen3_moe", "num_experts": EXPERTS}
    ),
    "gemma4": Blueprint(
        "Gemma4ForCausalLM",
        gemma4_layer,
        0.32,
        {
            "model_type": "gemma4_text",
            "hidden_act": None,
            "rope_theta": None,
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": _alternating(SLIDING),
            "sliding_window": WINDOW,
            "final_logit_softcapping": 30.0,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "attention_k_eq_v": False,
            "enable_moe_block": False,
            "use_double_wide_mlp": False,
            # SGLang wants heads of one size, and derives the last four only from a multimodal config.
            **dict.fromkeys(("global_head_dim", "swa_head_dim", "swa_v_head_dim", "v_head_dim"), HEAD_DIM),
            "swa_num_key_value_heads": 2,
            "rope_parameters": {
                SLIDING: _PLAIN_ROPE,
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        },
        embedding_scale=WIDTH**0.5,
    ),
    "gpt_oss": Blueprint(
        "GptOssForCausalLM",
        _gpt_oss,
        0.42,
        {
            "model_type": "gpt_oss",
            "attention_bias": True,
            "torch_dtype": "float16",  # SGLang's attention takes this type, whatever --dtype says
            "rms_norm_eps": 1e-5,  # as in the public models; vLLM reads no other
            "intermediate_size": EXPERT_MLP,
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": 2,
            "swiglu_limit": 7.0,
            "layer_types": _alternating(SLIDING),
            "sliding_window": WINDOW,
            "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": False},
        },
    ),
}
