"""Public bugs, put into throwaway copies of the engines. Each names the ready case that must catch it."""

from dataclasses import dataclass

from rigs.cpu.engines import SGLANG, VLLM, Engine
from rigs.cpu.overlays import Edit


@dataclass(frozen=True)
class Plant:
    name: str
    engine: Engine
    edit: Edit
    case: str
    claim: str
    """Words of the failure, with the phase that the probe names."""
    family: str | None = None
    """The family whose ready file has the case. None is the bundled Llama."""


_CRASH = "/generate broke off"
_DRAFT_KV = "the draft cache's KV is not the oracle's"
_PARITY = "test_tree_matches_chain_alone_and_together[topk=4]"
_SHALLOW = "test_batched[topk=4,num_steps=2]"
_VERIFY = "sglang/srt/speculative/eagle_worker_common.py"
_MOVE = "sglang/srt/speculative/spec_utils.py"
_DRAFT = "sglang/srt/speculative/eagle_worker_v2.py"
_SPECULATORS = "vllm/v1/worker/gpu/spec_decode"
_EMPTY_PREFIX = """        pool = self.draft_runner.token_to_kv_pool
        for row, length in zip(batch.req_pool_indices, batch.prefix_lens):
            slots = batch.req_to_token_pool.req_to_token[row, :length].long()
            pool.k_buffer[0][slots] = pool.v_buffer[0][slots] = 0
"""
_OLD_BOUNDS = """        starts = forward_batch.extend_prefix_lens.repeat_interleave(forward_batch.extend_seq_lens)
        forward_batch.positions = forward_batch.positions - starts
"""


def _before(file: str, line: str, added: str) -> Edit:
    return Edit(file, line, added + line)


PLANTS = (
    Plant(
        "path-not-compacted",
        SGLANG,
        _before(_VERIFY, "    nd = num_draft_tokens\n", "    return x\n"),
        _PARITY,
        "accept: a committed token is not the best of its own logits",
    ),
    Plant(
        "kv-not-moved",
        SGLANG,
        _before(_MOVE, "    size = bs * accept_index.shape[1]\n", "    return\n"),
        _SHALLOW,
        "compact: the target cache's KV is not the oracle's",
    ),
    Plant(
        "kv-move-overreads",
        SGLANG,
        Edit(_MOVE, "size = bs * accept_index.shape[1]", "size = batch.out_cache_loc.size(0)"),
        _PARITY,
        _CRASH,
    ),
    Plant(
        "bonus-stride",
        SGLANG,
        Edit(_VERIFY, "accept_index.shape[1],\n            bs,", "num_draft_tokens,\n            bs,"),
        _SHALLOW,
        _CRASH,
    ),
    Plant(
        "states-not-compacted",
        SGLANG,
        Edit(_VERIFY, "if logits_output.hidden_states is not None:", "if False:"),
        _SHALLOW,
        f"draft-extend: {_DRAFT_KV}",
    ),
    Plant(
        "prefix-not-backed",
        SGLANG,
        _before(_DRAFT, "        # Construct input_ids\n", _EMPTY_PREFIX),
        "test_warm[default]",
        f"cache reuse: {_DRAFT_KV}",
    ),
    Plant(
        "stale-draft-bounds",
        SGLANG,
        _before(_DRAFT, "        # Seed the first draft-decode loop from each request's last prefill\n", _OLD_BOUNDS),
        "test_chunked[page_size=4,overlap=True]",
        f"draft-extend: {_DRAFT_KV}",
    ),
    Plant(
        "wrong-stream",
        VLLM,
        Edit(f"{_SPECULATORS}/eagle/config.py", "depends_on_lookahead = True", "depends_on_lookahead = False"),
        "test_warm[default]",
        f"cache reuse: {_DRAFT_KV}",
    ),
    Plant(
        "never-committed",
        VLLM,
        Edit(
            "vllm/v1/core/kv_cache_manager.py",
            "self.coordinator.cache_blocks(request, ",
            "self.coordinator.cache_blocks(request, (not self.block_pool.num_hash_lookahead_tokens) * ",
            times=2,
        ),
        "test_warm_equals_cold[workload=repeat]",
        "a cache hit is not the golden's",
    ),
    Plant(
        "warm-up-bound",
        VLLM,
        Edit(
            "vllm/v1/worker/gpu/model_runner.py",
            "num_tokens = min(num_tokens, self.max_num_tokens - num_reqs * draft_slots)",
            "num_tokens += num_reqs * draft_slots",
        ),
        "test_batched[drafter=draft_model]",
        "the candidate did not start",
    ),
    Plant(
        "chunk-filler",
        VLLM,
        Edit(f"{_SPECULATORS}/target_dependent_ar/speculator.py", "if num_sampled > 0:", "if num_sampled >= 0:"),
        "test_chunked[default]",
        f"draft-extend: {_DRAFT_KV}",
    ),
)
