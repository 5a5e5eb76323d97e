"""Faults in capturing, choosing and padding graphs, and in warm-up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from specparity.engine.settings import PARALLEL_DRAFTERS
from specparity.harness.core.verdicts import Phase
from specparity.harness.faults.definition import Basis, EngineCall, Wrappers, fault, wrapped
from specparity.harness.faults.triggers import captured_in, settings_of

if TYPE_CHECKING:
    from torch import Tensor

    from specparity.engine.graphs.runner import GraphRunner
    from specparity.engine.model.lora import LoraSlots
    from specparity.engine.rows import Batch
    from specparity.engine.trace import GraphKey
    from specparity.engine.warmup import WarmUp
    from specparity.engine.worker import Worker
    from specparity.kernels.interface import Layout

DRAFT_EXTEND = "sgl-project/sglang#27545"
LORA_GRAPHS = "vllm-project/vllm#28318"
_FIRST_SEAT = 1


def _extend_layout(change: Callable[[Worker, Layout, int], Layout]) -> Wrappers:
    """`change` is given how many rows a request has beyond those of a path. Without a graph there are none."""

    def extend_rows(call: EngineCall, worker: Worker, lora: bool, batch: Batch, features: Tensor, last: Tensor) -> Any:
        spare = features.shape[1] - settings_of(worker).shape.num_steps - 1
        with wrapped({"rows:Layout": lambda make, *fields: change(worker, make(*fields), spare)}):
            return call(worker, lora, batch, features, last)

    return {"worker:Worker.extend_rows": extend_rows}


@fault(DRAFT_EXTEND, Basis.OBSERVED, Phase.DRAFT_EXTEND)
def qo_indptr_stride() -> Wrappers:
    """The draft-extend graph's `qo_indptr` advances by a path's length, while its rows lie a tree's size apart."""
    return _extend_layout(
        lambda worker, layout, spare: replace(
            layout, qo_indptr=layout.qo_indptr - spare * worker.runtime.arange(len(layout.qo_indptr))
        )
    )


@fault(
    DRAFT_EXTEND,
    Basis.REVIEW,
    Phase.DRAFT_EXTEND,
    inside_only="The rows that it skips lie beyond every accepted path, and nothing reads them.",
)
def max_query_len_short() -> Wrappers:
    """The draft-extend graph sizes its grid for a path, so the later rows of each request are never computed."""
    return _extend_layout(lambda _, layout, spare: replace(layout, max_query_len=layout.max_query_len - spare))


@fault(LORA_GRAPHS, Basis.OBSERVED, Phase.WARMUP, crashes=True)
def replay_before_sealing() -> Wrappers:
    """With LoRA specialization, the second warm-up pass of a size replays the drafter's graph from the first."""

    def run(call: EngineCall, runner: GraphRunner, batch: GraphKey, *rest: Any) -> Any:
        earlier = replace(batch, lora=not batch.lora)
        if not runner.sealed and batch.kind == "draft" and earlier in runner.graphs:
            call(runner, earlier, *rest)
        return call(runner, batch, *rest)

    return {"graphs.runner:GraphRunner.run": run}


def _looked_up_without_lora(*kinds: str) -> Wrappers:
    def key_for(call: EngineCall, runner: GraphRunner, batch: GraphKey) -> Any:
        return call(runner, replace(batch, lora=False) if runner.sealed and batch.kind in kinds else batch)

    return {"graphs.runner:GraphRunner.key_for": key_for}


@fault(
    LORA_GRAPHS,
    Basis.REVIEW,
    Phase.GRAPH_DISPATCH,
    inside_only="The drafter has no adapter, so its drafts stay the same, and servers count no graphs of a drafter.",
)
def lora_key_drafter() -> Wrappers:
    """The drafter's graphs are captured under the LoRA flag and looked up without it."""
    return _looked_up_without_lora("draft", "draft_extend")


@fault(LORA_GRAPHS, Basis.REVIEW, Phase.GRAPH_DISPATCH)
def lora_key_target() -> Wrappers:
    """The target's graphs are captured under the LoRA flag and looked up without it."""
    return _looked_up_without_lora("decode", "verify")


@fault(
    'vllm-project/vllm, "Fix assertion error in _dummy_run for MTP speculative decoding"',
    Basis.OBSERVED,
    Phase.WARMUP,
    crashes=True,
)
def warm_up_bound() -> Wrappers:
    """Warm-up sizes count the extra rows of MTP or a parallel drafter, and the bound that checks them does not."""

    def check_size(call: EngineCall, warm_up: WarmUp, rows: int, bound: int) -> Any:
        affected = settings_of(warm_up.worker).drafter in ("mtp", *PARALLEL_DRAFTERS)
        return call(warm_up, rows, warm_up.limits.token_budget if affected else bound)

    return {"warmup:WarmUp.check_size": check_size}


def _padded_with(kind: str, field: str, padding: Callable[[Tensor], Tensor]) -> Wrappers:
    """`padding` is given what the padding rows of one field of the batch held at the last replay."""

    def replay(call: EngineCall, runner: GraphRunner, key: GraphKey, inputs: tuple[Any, ...]) -> Any:
        if key.kind == kind:
            live, rows = (
                getattr(inputs[0], field),
                getattr(runner.buffers[key.kind].inputs[0], field)[: key.size].clone(),
            )
            rows[: len(live)], rows[len(live) :] = live, padding(rows[len(live) :])
            inputs = (inputs[0]._replace(**{field: rows}), *inputs[1:])
        return call(runner, key, inputs)

    return {"graphs.runner:GraphRunner.replay": replay}


@fault("lightseekorg/tokenspeed#955", Basis.OBSERVED, Phase.DRAFT)
def padding_keeps_draft_pages() -> Wrappers:
    """Padding rows of the draft graph keep the pages of an earlier, larger batch, and write into them."""
    return _padded_with("draft", "draft_slots", lambda leftovers: leftovers)


@fault("NVIDIA/TensorRT-LLM#16548", Basis.OBSERVED, Phase.DRAFT)
def padding_takes_first_seat() -> Wrappers:
    """Padding rows store their drafter's state in the first real seat, not in the scratch seat."""
    return _padded_with("draft_extend", "seats", lambda leftovers: leftovers * 0 + _FIRST_SEAT)


@fault("NVIDIA/TensorRT-LLM#17110", Basis.OBSERVED, Phase.VERIFY)
def kv_address_frozen() -> Wrappers:
    """The verify graph writes KV to the address that the dummy request had at capture."""
    return captured_in(
        "verify",
        {"model.storage:KVCache.write": lambda call, cache, layer, slots, *kv: call(cache, layer, slots * 0, *kv)},
    )


@fault("sgl-project/sglang#12903", Basis.OBSERVED, Phase.VERIFY)
def lora_segments_of_one_token() -> Wrappers:
    """The verify graph gives each request's adapter one row, although a request has a row for every node."""

    def rows(call: EngineCall, slots: LoraSlots, adapters: Tensor, owners: Tensor) -> Any:
        by_row = adapters.new_zeros(len(owners))
        by_row[: len(adapters)] = adapters
        return call(slots, by_row, slots.runtime.arange(len(owners)))

    return captured_in("verify", {"model.lora:LoraSlots.rows": rows})
