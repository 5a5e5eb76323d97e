"""A vLLM plugin that writes what the worker does to `$SPECPARITY_TRACE/trace-<pid>.jsonl`. For vLLM 0.35 and 0.36.

The engine's thread only starts copies and never waits for the device, since a wait could hide a race under async
scheduling. A second thread waits for the copies and writes the records.
"""

from __future__ import annotations

import base64
import functools
import importlib
import json
import os
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
Hook = Callable[..., object]
Release = Callable[[str], Iterable[Record]]
"""Makes the record of a request's release, given the reason."""

MAX_VOCAB = 4096
MAX_KV_BYTES = 64 << 20
MAX_STATE_BYTES = 1 << 20
METHODS = ("eagle", "eagle3", "draft_model", "mtp")
BLOCK_METHODS = ("dflash", "dspark", "ngram")
"""Of these the probe sees the drafts as the target verifies them, and nothing of the drafter's own passes."""
RUNNER = "vllm.v1.worker.gpu.model_runner"
RUNNER_NEEDS = """
    execute_model sample sample_tokens capture_model _set_active_loras model_state.compute_sample_logits vocab_size
    req_states.req_id_to_index req_states.num_computed_tokens.gpu lora_state.lora_requests cudagraph_manager
    block_tables.block_tables block_tables.num_blocks.np kv_cache_config.kv_cache_groups kv_caches_by_layer
"""
DRAFTER_NEEDS = "_prefill _run_model draft_attn_layer_names prefill_cudagraph_manager decode_cudagraph_manager"
PLAIN_BACKENDS = ("TritonAttentionImpl", "FlashAttentionImpl", "FlashInferImpl", "FlexAttentionImpl")
"""Their blocks are [heads, positions, K then V]."""
CPU_KERNELS = ("vec", "vec16")
"""Each head of their blocks is K as [head_dim, positions], then V as [positions, head_dim]."""


class Unfit(Exception):
    """The probe cannot follow this server. The message is for the user."""


class TraceWriter:
    """The file of one process, and the hooks that feed it. The first exception switches all of them off."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.on = folder, True
        self.pending: queue.Queue[tuple[Any, Iterable[Record]]] = queue.Queue()
        self.lock = threading.Lock()

    def start(self, parts: list[str]) -> None:
        self.write([], parts)
        threading.Thread(target=self.drain, name="specparity-probe", daemon=True).start()

    def put(self, records: Iterable[Record], copies: Any = None) -> None:
        """`records` may be a generator. It runs on the writer's thread, once the CUDA event `copies` is over."""
        self.pending.put((copies, records))

    def drain(self) -> None:
        while True:
            copies, records = self.pending.get()
            try:
                if copies is not None:
                    copies.synchronize()
                self.write(records)
            except Exception as error:
                self.fail(error)
            del copies, records  # Pinned memory is freed now, and not during some later capture.
            self.pending.task_done()

    def write(self, records: Iterable[Record], parts: Iterable[str] = ()) -> None:
        """Opens the file each time, so that a forked worker never writes to its parent's."""
        lines = [json.dumps(record) + "\n" for record in records]
        with self.lock, (self.folder / f"trace-{os.getpid()}.jsonl").open("a", encoding="utf-8") as file:
            if not file.tell():
                version = importlib.import_module("vllm").__version__
                header = {"kind": "specparity trace", "schema": 1, "engine": "vllm", "version": version}
                file.write(json.dumps(header | {"parts": list(parts)}) + "\n")
            file.write("".join(lines))

    def fail(self, error: Exception) -> None:
        if not self.on:
            return
        self.on = False
        reason = str(error) if isinstance(error, Unfit) else f"the probe failed with {type(error).__name__}: {error}"
        try:
            self.write([{"event": "problem", "reason": " ".join(reason.split())}])
        except OSError as unwritable:
            os.write(2, f"specparity: {reason}, and the trace cannot be written: {unwritable}\n".encode())

    def guarded(self, hook: Hook | None, /, *args: Any, **kwargs: Any) -> None:
        if hook and self.on:
            try:
                hook(*args, **kwargs)
            except Exception as error:
                self.fail(error)

    def hook(self, owner: Any, name: str, before: Hook | None = None, after: Hook | None = None) -> None:
        """`before` gets the method's arguments. `after` gets its result and then its arguments."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            self.guarded(before, *args, **kwargs)
            result = method(*args, **kwargs)
            self.guarded(after, result, *args, **kwargs)
            return result

        setattr(owner, name, hooked)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Starts a copy on the engine's stream, so no later kernel can change what it reads. CUDA pins the result."""
    return tensor.contiguous().to("cpu", non_blocking=True, copy=True)


def encoded(tensor: torch.Tensor) -> Record:
    array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    data = base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def event(name: str, step: int, engine_id: str, **fields: Any) -> Record:
    """The request `a` is `cmpl-a-0-<8 hex digits>` to vLLM. Other ids, as of several samples, are kept whole."""
    match = re.fullmatch(r"cmpl-(.*?)-0(?:-[0-9a-f]{8})?", engine_id, re.DOTALL)
    return {"event": name, "step": step, "request": match[1] if match else engine_id, **fields}


@dataclass(frozen=True)
class Layer:
    name: str
    group: int
    cpu_layout: bool
    latent: bool

    def unpaged(self, blocks: torch.Tensor) -> torch.Tensor:
        """From [blocks, kv_heads, block_size, 2 * head_dim] to [2, positions, kv_heads, head_dim]."""
        if self.latent:  # One vector a position, whose halves stand for K and V.
            return blocks.reshape(-1, 1, 2, blocks.shape[-1] // 2).permute(2, 0, 1, 3)
        if self.cpu_layout:
            count, heads, size, width = blocks.shape
            keys, values = blocks.view(count, heads, 2, size, width // 2).unbind(2)
            keys = keys.view(count, heads, width // 2, size).mT
        else:
            keys, values = blocks.chunk(2, dim=3)
        return torch.stack((keys, values)).transpose(2, 3).flatten(1, 2)


def readable_caches(runner: Any) -> dict[str, list[Layer]]:
    """The layers of each cache that is whole and plain. A sliding window is not whole: it gives old blocks back."""
    if runner.parallel_config.world_size > 1:
        return {}
    drafts = getattr(runner.speculator, "draft_attn_layer_names", ())
    groups = runner.kv_cache_config.kv_cache_groups
    group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
    caches: dict[str, list[Layer]] = {}
    shapes: dict[str, set[tuple[int, int] | None]] = {}
    for name, module in runner.compilation_config.static_forward_context.items():  # In the order of the layers.
        if name not in group_of or not hasattr(module, "impl"):  # A recurrent layer has no KV.
            continue
        group, pool = groups[group_of[name]], runner.kv_caches_by_layer[name]
        cpu_layout = getattr(module, "isa", None) in CPU_KERNELS
        latent = type(module).__name__ == "MLAAttention"
        known = cpu_layout or type(module.impl).__name__ in PLAIN_BACKENDS
        paged = (module.num_kv_heads, group.block_size, 2 * module.head_size)
        plain = (
            (pool[0].numel() == group.block_size * module.head_size if latent else known and pool.shape[1:] == paged)
            and not group.sliding_window_reach
            and pool.dtype in (torch.float32, torch.float16, torch.bfloat16)
            and not (name in drafts and runner.speculative_config.method in BLOCK_METHODS)
        )
        cache = "draft" if name in drafts else "target"
        caches.setdefault(cache, []).append(Layer(name, group_of[name], cpu_layout, latent))
        shapes.setdefault(cache, set()).add((module.num_kv_heads, module.head_size) if plain else None)
    return {cache: layers for cache, layers in caches.items() if len(shapes[cache]) == 1 and None not in shapes[cache]}


def recurrent_layers(runner: Any) -> list[tuple[int, torch.Tensor]]:
    """Each recurrent layer's group and pool of states. None if they are large, sharded, or kept as logs to replay."""
    groups, context = runner.kv_cache_config.kv_cache_groups, runner.compilation_config.static_forward_context
    group_of = {name: index for index, group in enumerate(groups) for name in group.layer_names}
    found = [(group_of[name], one.kv_cache) for name, one in context.items() if hasattr(one, "get_state_shape")]
    if runner.parallel_config.world_size > 1 or any(len(pools) != 2 or pools[1].ndim != 4 for _, pools in found):
        return []
    small = sum(pools[1][0].nbytes for _, pools in found) <= MAX_STATE_BYTES
    return [(group, pools[1]) for group, pools in found if small]


def released(
    record: Record, length: torch.Tensor, kv: dict[str, list[tuple[Layer, torch.Tensor]]], reason: str
) -> Iterator[Record]:
    stacks = {
        cache: torch.stack([layer.unpaged(blocks)[:, : int(length)] for layer, blocks in layers])
        for cache, layers in kv.items()
    }
    yield record | {"reason": reason, "kv": {cache: encoded(stack) for cache, stack in stacks.items()}}


def forwarded(step: int, batch: Any, host: dict[str, torch.Tensor], extra_rows: int) -> Iterator[Record]:
    """A record for each request of a step. A draft model extends by one token more than EAGLE: `extra_rows`."""
    for index, engine_id in enumerate(batch.req_ids):
        first, last = batch.cu_num_logits_np[index : index + 2].tolist()
        root, count = int(host["positions"][first]), int(host["num_sampled"][index])
        logits = host["logits"][first:last] if "logits" in host else None
        if batch.is_prefilling_np[index]:
            drafts = last - first - 1
            start = root + 1 + drafts - int(batch.num_scheduled_tokens[index])
            row = None if logits is None else encoded(logits[0])
            record = event("prefilled", step, engine_id, start=start, end=root + 1, logits=row)
            if drafts:  # vLLM pads a prefill of one token with drafts of token 0, and counts that as a verify step.
                record["placeholders"] = {"drafted": drafts, "accepted": count - 1}
            yield record
            continue
        # -1 marks a slot without a draft.
        tokens = host["tokens"][first:last].tolist()
        tokens = tokens[: tokens.index(-1, 1)] if -1 in tokens[1:] else tokens
        finite = {"verify": host["verify"][first : first + len(tokens)].tolist()}
        if "draft_extend" in host:  # The rows of rejected drafts are padding to the drafter.
            offset = int(batch.query_start_loc_np[index]) + index * extra_rows
            finite["draft_extend"] = host["draft_extend"][offset : offset + count + extra_rows].tolist()
        yield event("decoded", step, engine_id, root=root, tokens=tokens) | {
            "parents": list(range(-1, len(tokens) - 1)),
            "scores": None,
            "path": list(range(count)),
            "committed": host["sampled"][index, :count].tolist(),
            "logits": None if logits is None else encoded(logits[:count]),
            "finite": finite,
            "state": encoded(host["states"][index]) if "states" in host else None,
        }


class RunnerProbe:
    """Follows one model runner. It is made once the KV cache exists, and so misses the captures that size it."""

    def __init__(self, trace: TraceWriter, runner: Any) -> None:
        method = runner.speculative_config and runner.speculative_config.method
        self.trace, self.runner, self.drafter = trace, runner, runner.speculator if method in METHODS else None
        self.extra_rows = int(method == "draft_model")
        self.caches, self.recurrent = readable_caches(runner), recurrent_layers(runner)
        self.serving, self.step = False, 0
        self.batch: Record | None = None
        """The live requests of the step under way. Warm-up and dummy runs have none."""
        self.leaving: dict[str, Release] = {}
        """A preempted request waits here until it is back or has ended. A step still in flight can finish it."""
        self.host: dict[str, torch.Tensor] = {}
        self.input_batch: Any = None
        self.draft_states: Any = None
        """What the drafter's last pass returned."""
        self.lora_active = False
        self.capturing: tuple[str, Any] | None = None

    def attach(self) -> None:
        runner, hook = self.runner, self.trace.hook
        graphs = not runner.model_config.enforce_eager and runner.cudagraph_manager.needs_capture()
        parts = {"trees": True, "logits": runner.vocab_size <= MAX_VOCAB, "kv": self.caches, "graphs": graphs}
        self.trace.start([part for part, held in parts.items() if held])
        hook(runner, "execute_model", before=self.on_schedule)
        hook(runner.model_state, "compute_sample_logits", after=self.on_logits)
        hook(runner, "sample", after=self.on_sample)
        hook(runner, "sample_tokens", after=self.on_step_end)
        if self.drafter:
            hook(self.drafter, "_run_model", after=self.on_draft_pass)
            hook(self.drafter, "_prefill", after=lambda *_, **__: self.on_draft_extend(self.draft_states))
        if graphs:
            hook(runner, "_set_active_loras", before=self.on_loras)
            hook(runner, "capture_model", before=self.on_capture_begin, after=self.on_sealed)
            hook(torch.cuda.CUDAGraph, "capture_end", after=self.on_captured)
            hook(torch.cuda.CUDAGraph, "replay", after=self.on_replayed)
            self.watch_captures(importlib.import_module("vllm.v1.worker.gpu.cudagraph_utils").CudaGraphManager)

    def put_after_copies(self, records: Iterable[Record]) -> None:
        copies = None
        if self.runner.device.type == "cuda":
            cuda: Any = torch.cuda  # Its events have no types.
            copies = cuda.Event(blocking=True)
            copies.record()
        self.trace.put(records, copies)

    def on_schedule(self, scheduled: Any, *_: Any, dummy_run: bool = False, **__: Any) -> None:
        """Runs before the step can reuse a freed block. An idle engine runs an empty step for its last releases."""
        self.batch, self.host = None, {}
        if dummy_run or not self.serving:
            return
        finished, aborted = scheduled.finished_req_ids, getattr(scheduled, "specparity_aborted", ())
        for engine_id in finished.union(scheduled.preempted_req_ids or ()):
            if engine_id in self.runner.req_states.req_id_to_index:
                self.leaving[engine_id] = self.copy_caches(engine_id)
        reasons = {new.req_id: "preempted" for new in scheduled.scheduled_new_reqs}
        reasons |= {engine_id: "aborted" if engine_id in aborted else "finished" for engine_id in finished}
        for engine_id in sorted(reasons.keys() & self.leaving.keys()):
            self.put_after_copies(self.leaving.pop(engine_id)(reasons[engine_id]))
        if not (live := scheduled.num_scheduled_tokens):
            return
        self.step += 1
        adapted = set(self.runner.lora_state.lora_requests)
        for new in scheduled.scheduled_new_reqs:
            known, hit = len(new.prefill_token_ids), new.num_computed_tokens
            self.trace.put([event("admitted", self.step, new.req_id, known=known, hit=hit)])
            if new.lora_request:
                adapted.add(new.req_id)
        self.batch = {"size": len(live), "lora": not adapted.isdisjoint(live)}

    def copy_caches(self, engine_id: str) -> Release:
        states, tables, pools = self.runner.req_states, self.runner.block_tables, self.runner.kv_caches_by_layer
        row = states.req_id_to_index[engine_id]
        blocks = [table.gpu[row, : tables.num_blocks.np[group, row]] for group, table in enumerate(tables.block_tables)]
        layers = [layer for cache in self.caches.values() for layer in cache]
        kv = {}
        if sum(len(blocks[layer.group]) * pools[layer.name][0].nbytes for layer in layers) <= MAX_KV_BYTES:
            for name, cache in self.caches.items():
                kv[name] = [(layer, to_host(pools[layer.name][blocks[layer.group]])) for layer in cache]
        # Only the device knows how many drafts of the last step were accepted.
        length = to_host(states.num_computed_tokens.gpu[row : row + 1])
        return functools.partial(released, event("released", self.step, engine_id), length, kv)

    def on_logits(self, logits: torch.Tensor, *_: Any, **__: Any) -> None:
        """Runs before the grammar and the sampler edit the logits in place."""
        if self.batch:
            self.host["verify"] = to_host(logits.isfinite().all(dim=1))
            if self.runner.vocab_size <= MAX_VOCAB:
                self.host["logits"] = to_host(logits)

    def on_sample(self, result: Any, _states: Any, batch: Any, *_: Any, **__: Any) -> None:
        if self.batch:
            self.input_batch = batch
            self.host["tokens"] = to_host(batch.input_ids[batch.logits_indices])
            self.host["positions"] = to_host(batch.positions[batch.logits_indices])
            self.host["sampled"] = to_host(result[0].sampled_token_ids)
            self.host["num_sampled"] = to_host(result[1])

    def on_draft_pass(self, states: Any, *_: Any, **__: Any) -> None:
        self.draft_states = states[0] if isinstance(states, tuple) else states

    def on_draft_extend(self, states: torch.Tensor) -> None:
        if self.batch:
            self.host["draft_extend"] = to_host(states.isfinite().all(dim=1))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.batch and self.host:
            if self.recurrent:
                self.host["states"] = to_host(self.recurrent_states(self.input_batch.idx_mapping.long()))
            self.put_after_copies(forwarded(self.step, self.input_batch, self.host, self.extra_rows))
        self.batch, self.host, self.input_batch, self.draft_states = None, {}, None, None

    def recurrent_states(self, rows: torch.Tensor) -> torch.Tensor:
        """Those that the next step will read. A step leaves one block for each node, from the running column on."""
        kept, tables = self.runner.model_state, self.runner.block_tables.block_tables
        running = kept._mamba_state_idx_gpu[rows] if self.runner.cache_config.enable_prefix_caching else 0
        columns = (running + kept.num_accepted_tokens_gpu[rows] - 1).long()
        return torch.stack([pool[tables[group].gpu[rows, columns]] for group, pool in self.recurrent], dim=1)

    def on_loras(self, _prompt_loras: Any, token_loras: Any, *_: Any, **__: Any) -> None:
        self.lora_active = any(token_loras)

    def on_capture_begin(self, *_: Any, **__: Any) -> None:
        """Lets the writer finish, as its wait for a CUDA event would break a capture."""
        self.batch = None
        self.trace.pending.join()

    def watch_captures(self, managers: Any) -> None:
        """A manager asks for a forward function just before each capture, which tells what the graph is for."""
        capture = managers.capture

        def watched(manager: Any, create_forward_fn: Hook, *args: Any, **kwargs: Any) -> Any:
            def create(shape: Any, *args: Any, **kwargs: Any) -> Any:
                self.trace.guarded(self.on_shape, manager, shape)
                return create_forward_fn(shape, *args, **kwargs)

            try:
                return capture(manager, create, *args, **kwargs)
            finally:
                self.capturing = None

        managers.capture = watched

    def on_shape(self, manager: Any, shape: Any) -> None:
        kinds = {self.runner.cudagraph_manager: "verify" if self.runner.speculator else "decode"}
        if self.drafter:
            kinds[self.drafter.prefill_cudagraph_manager] = "draft_extend"
            kinds[self.drafter.decode_cudagraph_manager] = "draft"
        for_decodes = shape.cg_mode.name == "FULL" and (shape.uniform_token_count or shape.max_query_len)
        self.capturing = (kinds[manager], shape) if for_decodes and manager in kinds else None

    def on_captured(self, _: None, graph: Any) -> None:
        if self.capturing:
            kind, shape = self.capturing
            # The target's graph holds the adapters that are active, whatever its key says. A drafter has only the key.
            lora = self.lora_active if kind in ("decode", "verify") else shape.num_active_loras > 0
            graph.specparity_label = {"kind": kind, "size": shape.num_reqs, "lora": lora}
            # A replay writes the states to this same tensor. Holding it keeps the graph from reusing its memory.
            graph.specparity_states = self.draft_states if kind == "draft_extend" else None
            self.trace.put([{"event": "captured", "step": 0, "graph": graph.specparity_label}])

    def on_sealed(self, *_: Any, **__: Any) -> None:
        self.trace.put([{"event": "sealed", "step": 0}])

    def on_replayed(self, _: None, graph: Any) -> None:
        if label := getattr(graph, "specparity_label", None):
            self.trace.put([{"event": "replayed", "step": self.step, "graph": label, "batch": self.batch}])
            if graph.specparity_states is not None:
                self.on_draft_extend(graph.specparity_states)


def require(owner: Any, names: str) -> None:
    for name in names.split():
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise Unfit(f"{type(owner).__name__} has no {name}. The probe knows vLLM 0.35 and 0.36") from None


def check_fit(runner: Any) -> None:
    if all(base.__module__ != RUNNER for base in type(runner).__mro__):
        raise Unfit(f"the probe needs the model runner of {RUNNER}, and not {type(runner).__module__}")
    if runner.device.type not in ("cuda", "cpu") or runner.is_pooling_model:
        raise Unfit("the probe needs a model that generates, on CUDA or a CPU")
    if runner.use_pp or runner.pcp_manager or runner.batch_sharder:
        raise Unfit("rank 0 does not sample the whole batch under pipeline, prefill-context or sampling parallelism")
    require(runner, RUNNER_NEEDS)
    if speculation := runner.speculative_config:
        if speculation.method not in (known := METHODS + BLOCK_METHODS):
            raise Unfit(f"the probe knows the methods {', '.join(known)}, and not {speculation.method}")
        if speculation.enable_adaptive_verification:
            raise Unfit("the probe cannot follow adaptive verification, which divides the drafts on the device")
        if speculation.method != "ngram":
            require(runner.speculator, DRAFTER_NEEDS if speculation.method in METHODS else "draft_attn_layer_names")


def watch_worker(trace: TraceWriter, worker: Any) -> None:
    """Warm-up sends made-up requests through the whole runner, so requests count only after it."""
    probe: RunnerProbe | None = None

    def before_warm_up() -> None:
        nonlocal probe
        if probe is None:
            check_fit(worker.model_runner)
            probe = RunnerProbe(trace, worker.model_runner)
            probe.attach()
        probe.serving = False

    def after_warm_up(_: Any) -> None:
        if probe:
            probe.serving = True

    if worker.rank == 0:
        trace.hook(worker, "compile_or_warm_up_model", before_warm_up, after_warm_up)


def install(trace: TraceWriter) -> None:
    """Workers are not told why a request ended, so the scheduler's output carries the aborted ones to them."""
    aborted: set[str] = set()

    def on_free(_scheduler: Any, request: Any, *_: Any, **__: Any) -> None:
        if request.status.name == "FINISHED_ABORTED":
            aborted.add(request.request_id)

    def on_scheduled(scheduled: Any, *_: Any, **__: Any) -> None:
        scheduled.specparity_aborted = aborted & scheduled.finished_req_ids
        aborted.difference_update(scheduled.finished_req_ids)

    scheduler = importlib.import_module("vllm.v1.core.sched.scheduler").Scheduler
    wrapper = importlib.import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
    trace.hook(scheduler, "_free_request", before=on_free)
    trace.hook(scheduler, "schedule", after=on_scheduled)
    trace.hook(wrapper, "init_device", after=lambda _, wrapped: watch_worker(trace, wrapped.worker))


def register() -> None:
    """Runs in each of vLLM's processes, or in the one that they are forked from. Only a worker starts the writer."""
    if folder := os.environ.get("SPECPARITY_TRACE"):
        trace = TraceWriter(Path(folder))
        trace.guarded(install, trace)
