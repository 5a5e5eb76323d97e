"""Public bugs that need one of today's families, for `python -m rigs.gpu_plants`."""

from rigs.cpu.engines import SGLANG, VLLM
from rigs.cpu.overlays import Edit
from rigs.cpu.plants import Plant

_HYBRID = "vllm/v1/worker/gpu/model_states/mamba_hybrid.py"
_COMMIT = """        if hasattr(attn_backend, "update_mamba_state_after_mtp_verify"):\n"""
_STATE = "compact: the recurrent state is not the oracle's"
_PREFILL = "prefill: a prefill's logits are not the oracle's"
_ANSWERS = "test_answers_that_end_around_a_page_end"
_BATCHED = "test_batched[default]"
_CACHING = "            enable_caching=self.cache_config.enable_prefix_caching"


def _before_commit(line: str) -> Edit:
    return Edit("sglang/srt/speculative/spec_utils.py", _COMMIT, f"        {line}\n{_COMMIT}")


IN_FAMILIES = (
    Plant(  # mlx-lm#1109
        "state-keeps-rejected",
        SGLANG,
        _before_commit("last_correct_step_indices = torch.full_like(last_correct_step_indices, draft_token_num - 1)"),
        _BATCHED,
        _STATE,
        "qwen3_5",
    ),
    Plant(  # sglang#35821
        "checkpoint-past-accepted",
        SGLANG,
        _before_commit(
            "if mamba_steps_to_track is not None: "
            "mamba_steps_to_track = mamba_steps_to_track.masked_fill(mamba_steps_to_track >= 0, draft_token_num - 1)"
        ),
        _ANSWERS,
        _PREFILL,
        "qwen3_5",
    ),
    Plant(  # sglang#31099
        "checkpoint-not-written",
        SGLANG,
        Edit(
            "sglang/srt/layers/attention/hybrid_linear_attn_backend.py",
            "        if forward_metadata.has_mamba_track_mask:\n            # Triton always",
            "        if False:\n            # Triton always",
        ),
        _ANSWERS,
        _PREFILL,
        "qwen3_5",
    ),
    Plant(  # llama.cpp#26425
        "slot-keeps-its-state",
        SGLANG,
        Edit("sglang/srt/mem_cache/memory_pool.py", "req.kv.mamba_needs_clear = True", "pass"),
        "test_a_slot_forgets_its_last_request",
        _PREFILL,
        "qwen3_5",
    ),
    Plant(  # llama.cpp#27106, whose cause is not stated
        "head-skips-a-norm",
        SGLANG,
        Edit("sglang/srt/models/qwen3_5_mtp.py", "hidden_states = self.pre_fc_norm_hidden(hidden_states)", "pass"),
        _BATCHED,
        "the draft cache's KV is not the oracle's",
        "qwen3_5",
    ),
    Plant(  # vllm#39273. Its case is in vllm-dynamic.toml.
        "draftless-step-forgets",
        VLLM,
        Edit(
            _HYBRID,
            "is_decode, num_draft_tokens_per_req, -1",
            "is_decode & (num_draft_tokens_per_req > 0), num_draft_tokens_per_req, -1",
        ),
        "test_a_step_without_drafts_follows_one_with",
        "answered HTTP 500",
        "qwen3_5",
    ),
    Plant(  # vllm#53912
        "state-saved-off-page-end",
        VLLM,
        Edit(
            "vllm/v1/worker/replayssm_utils.py",
            "accept_token_bias = aligned_new_computed - ",
            "accept_token_bias = new_num_computed - ",
        ),
        _ANSWERS,
        _PREFILL,
        "qwen3_5",
    ),
    Plant(  # vllm#54360
        "never-hits-under-mtp",
        VLLM,
        Edit(
            "vllm/v1/core/sched/scheduler.py",
            _CACHING,
            f"{_CACHING} and not (self.num_spec_tokens and kv_cache_config.has_mamba_layers)",
        ),
        _ANSWERS,
        "a hit is shorter than without speculation",
        "qwen3_5",
    ),
    Plant(  # vllm#55605, whose cause is not stated
        "head-swaps-its-inputs",
        VLLM,
        Edit(
            "vllm/model_executor/models/glm4_moe_mtp.py",
            "[inputs_embeds, previous_hidden_states]",
            "[previous_hidden_states, inputs_embeds]",
        ),
        _BATCHED,
        "the draft cache's KV is not the oracle's",
        "glm4_moe",
    ),
)
