"""A plugin for SGLang's scheduler processes, which writes what each step did to `$SPECPARITY_TRACE`.

The engine's thread only queues copies on the device. Waiting for one would hide a race under overlap scheduling, so
another thread waits, builds the records and writes them. The hooks fit SGLang 0.5.23 and 1.0.1.
"""

import base64
import contextlib
import functools
import importlib
import itertools
import json
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

Record = dict[str, Any]
Tensors = dict[str, torch.Tensor]
Arrays = dict[str, Any]
Builder = Callable[[Arrays], Iterable[Record]]
"""Makes records on the writer's thread, out of the copied tensors as numpy arrays."""

MAX_VOCAB = 4096
MAX_KV_BYTES = 64 << 20
MAX_STATE_BYTES = 1 << 20
CACHING_WORKERS = ("EAGLEWorkerV2", "StandaloneWorkerV2")
"""Their drafter has a KV cache and a draft-extend pass. Of the other drafters the probe sees only the drafts."""
BLOCK_WORKERS = ("DFlashWorkerV2", "DSparkWorkerV2")
WORKERS = ("TpModelWorker", "FrozenKVMTPWorkerV2", *CACHING_WORKERS, *BLOCK_WORKERS)
DRAFT_GRAPHS = {"EAGLEDraftCudaGraphRunner": "draft", "EAGLEDraftExtendCudaGraphRunner": "draft_extend"}


def register() -> None:
    if folder := os.environ.get("SPECPARITY_TRACE"):
        probe = SchedulerProbe(Path(folder))
        probe.guarded(probe.install)


class Writer:
    """Writes records in the order in which they were put. Its thread starts in the scheduler, so after any fork."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.off = self.started = False
        self._capture = threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Builder, Tensors, Any]] = queue.SimpleQueue()

    def start(self, parts: list[str]) -> None:
        self.started = True
        version = getattr(sys.modules.get("sglang"), "__version__", "unknown")
        self._write([{"kind": "specparity trace", "schema": 1, "engine": "sglang", "version": version, "parts": parts}])
        if parts:
            threading.Thread(target=self._run, name="specparity-probe", daemon=True).start()

    def pause_during_captures(self) -> None:
        """Some graphs are captured while serving. Waiting for an event or freeing pinned memory would break that."""
        graph: Any = torch.cuda.CUDAGraph
        begin, end = graph.capture_begin, graph.capture_end

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._capture:
                begin(*args, **kwargs)
                self._capture.acquire()

        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                end(*args, **kwargs)
            finally:
                with contextlib.suppress(RuntimeError):  # The capture never began, so the lock is not held.
                    self._capture.release()

        graph.capture_begin, graph.capture_end = capture_begin, capture_end

    def say(self, record: Record) -> None:
        self.put(lambda _: [record], {})

    def put(self, build: Builder, copies: Tensors, stream: Any = None) -> None:
        """`stream` is the one that makes the copies, and None on a CPU."""
        # A wait for a blocking event sleeps, where the usual kind would spin on a core.
        new_event: Any = torch.cuda.Event
        self._jobs.put((build, copies, None if stream is None else stream.record_event(new_event(blocking=True))))

    def fail(self, reason: str) -> None:
        self.off, problem = True, {"event": "problem", "reason": " ".join(reason.split())}
        if self.started:
            self.say(problem)
        else:
            self.start([])
            self._write([problem])

    def _run(self) -> None:
        try:
            while True:
                jobs = [self._jobs.get()]
                jobs += [self._jobs.get() for _ in range(self._jobs.qsize())]
                with self._capture:
                    arrived = [_arrived(*job) for job in jobs]
                    jobs.clear()
                self._write(record for build, arrays in arrived for record in build(arrays))
        except Exception as error:
            self.off = True
            self._write([{"event": "problem", "reason": f"the probe could not write a record: {error!r}"}])

    def _write(self, records: Iterable[Record]) -> None:
        with (self.folder / f"trace-{os.getpid()}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)


@dataclass
class StepNotes:
    """What the hooks have seen of the step that is being launched."""

    number: int = 0
    batch: Record | None = None
    stream: Any = None
    prefills: dict[int, Record] = field(default_factory=dict)
    decodes: dict[int, Record] = field(default_factory=dict)
    """These two have the beginnings of the step's records, by their row of the batch."""
    ends: list[int] = field(default_factory=list)
    """Where each row's input tokens end, in a pass without drafts."""
    verifies: bool = False
    rows: Any = None
    """The requests' rows in the engine's table."""
    copies: Tensors = field(default_factory=dict)


class SchedulerProbe:
    def __init__(self, folder: Path) -> None:
        self.writer, self.step = Writer(folder), StepNotes()
        self.scheduler: Any = None
        self.admitted: set[str] = set()
        self.graphs: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
        self.caches: dict[str, Any] = {}
        self.states: torch.Tensor | None = None
        self.speculates = False

    def guarded(self, action: Callable[..., None], *args: Any) -> None:
        """Runs `action` so that no exception reaches the engine. The first one switches the probe off."""
        try:
            if not self.writer.off:
                action(*args)
        except Exception as error:
            try:
                self.writer.fail(f"the probe does not fit this SGLang server: {type(error).__name__}: {error}")
            except OSError as refusal:
                print(f"specparity's probe cannot write its trace: {refusal}", file=sys.stderr)

    def hook(
        self, owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
    ) -> None:
        """`before` gets the call's positional arguments. `after` gets the result, and then those."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if before:
                self.guarded(before, *args)
            result = original(*args, **kwargs)
            if after:
                self.guarded(after, result, *args)
            return result

        setattr(owner, name, hooked)

    def install(self) -> None:
        """Runs in every process of the server. Only a scheduler ever calls these hooks."""
        scheduler = _engine("managers.scheduler").Scheduler
        self.hook(scheduler, "init_all_cuda_graphs", self.watch_graphs, self.sealed)
        self.hook(scheduler, "__init__", after=self.watch_steps)

    def watch_graphs(self, scheduler: Any) -> None:
        """The workers exist by now and nothing is captured yet, so this is where a server is taken or refused."""
        parallel, worker = _engine("managers.scheduler").get_parallel(), scheduler.draft_worker or scheduler.tp_worker
        if parallel.tp_rank or parallel.pp_rank:
            self.writer.off = True
        elif type(worker).__name__ not in WORKERS:
            self.writer.fail(f"the probe reads {', '.join(WORKERS)}, and not {type(worker).__name__}")
        elif parallel.pp_size > 1 or parallel.attn_dp_enabled:
            self.writer.fail("the probe reads neither pipeline stages nor data-parallel attention")
        elif not scheduler.is_generation or scheduler.tp_worker.is_dllm():
            self.writer.fail("the probe reads only models that generate one token after another")
        else:
            self.scheduler, self.speculates = scheduler, worker is not scheduler.tp_worker
            backend = _engine("model_executor.runner_backend.full_cuda_graph_backend").FullCudaGraphBackend
            self.hook(backend, "capture_one", after=self.captured)
            self.hook(torch.cuda.CUDAGraph, "replay", after=self.replayed)

    def watch_steps(self, _: None, scheduler: Any, *rest: Any) -> None:
        """Start-up is over, so its dummy passes give no records."""
        if scheduler.disaggregation_mode.value != "null":
            self.writer.fail("the probe does not read disaggregated servers")
            return
        worker, target = scheduler.model_worker, scheduler.tp_worker.model_runner
        self.hook(worker, "forward_batch_generation", self.begin, self.end)
        self.hook(target, "forward", self.before_target, self.after_target)
        self.hook(target, "sample", after=self.sampled)
        runners = {"target": target}
        if type(worker).__name__ in BLOCK_WORKERS:
            self.hook(target, "forward", self.before_block)
        elif self.speculates:
            self.hook(worker, "verify", self.before_verify, self.after_verify)
        if type(worker).__name__ in CACHING_WORKERS:
            runners["draft"] = worker.draft_worker.draft_runner
            graphed = _engine("speculative.eagle_draft_extend_cuda_graph_runner").EAGLEDraftExtendCudaGraphRunner
            self.hook(runners["draft"], "forward", after=self.after_drafter)
            self.hook(graphed, "execute", after=self.after_draft_extend)
        # Each module that imported this function holds a name of its own for it.
        release = _engine("mem_cache.common").release_kv_cache
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.srt.") and getattr(module, "__dict__", {}).get("release_kv_cache") is release:
                self.hook(module, "release_kv_cache", self.release)
        self.writer.pause_during_captures()
        if scheduler.tp_size == 1 and not scheduler.enable_unified_memory:
            found = {name: _buffers(runner.token_to_kv_pool) for name, runner in runners.items()}
            self.caches = {name: halves for name, halves in found.items() if halves}
            self.states = _states(scheduler.req_to_token_pool)
        logits = scheduler.model_config.vocab_size <= MAX_VOCAB
        parts = {"trees": True, "logits": logits, "kv": self.caches, "graphs": self.graphs}
        self.writer.start([part for part, there in parts.items() if there])

    def captured(self, _: None, backend: Any, key: Any, *rest: Any) -> None:
        runner = backend._cuda_graph_runner
        plain = "draft" if runner.model_runner.is_draft_worker else "verify" if self.speculates else "decode"
        kinds = DRAFT_GRAPHS | {"DecodeCudaGraphRunner": plain}
        if kind := kinds.get(type(runner).__name__):
            # With adapters loaded, the target's graphs hold their kernels, except for a variant that is labelled so.
            lora = runner.model_runner.lora_manager is not None and key.variant_label != "nolora"
            graph = self.graphs[backend._graphs[key]] = {"kind": kind, "size": key.size, "lora": lora}
            self.writer.say({"event": "captured", "step": self.step.number, "graph": graph})

    def sealed(self, *_: Any) -> None:
        self.writer.say({"event": "sealed", "step": 0})

    def replayed(self, _: None, graph: Any) -> None:
        if known := self.graphs.get(graph):
            self.writer.say({"event": "replayed", "step": self.step.number, "graph": known, "batch": self.step.batch})

    def begin(self, batch: Any) -> None:
        """Runs on the stream of the forward passes, which under overlap is not the scheduler's."""
        truth = {"size": len(batch.reqs), "lora": any(req.lora_id is not None for req in batch.reqs)}
        stream = torch.cuda.current_stream() if batch.seq_lens.is_cuda else None
        step = self.step = StepNotes(self.step.number + 1, truth, stream)
        step.rows, extends = batch.req_pool_indices, batch.forward_mode.is_extend()
        step.ends = list(itertools.accumulate(batch.extend_lens if extends else [1] * len(batch.reqs)))
        for row, req in enumerate(batch.reqs):
            about = {"step": step.number, "request": req.rid}
            # With --enable-mixed-chunk, running requests decode one token at the end of a prefill batch.
            if not extends or req in (batch.decoding_reqs or ()):
                step.decodes[row] = {"event": "decoded", **about}
                continue
            start, count = int(batch.prefix_lens[row]), int(batch.extend_lens[row])
            step.prefills[row] = {"event": "prefilled", **about, "start": start, "end": start + count}
            if req.rid not in self.admitted:
                self.admitted.add(req.rid)
                self.writer.say({"event": "admitted", **about, "known": _known(req), "hit": start})

    def before_verify(self, batch: Any) -> None:
        tree, self.step.verifies = batch.spec_info, True
        self.copy(roots=batch.seq_lens, tokens=tree.draft_token)
        self.copy(children=tree.retrieve_next_token, siblings=tree.retrieve_next_sibling)

    def before_block(self, batch: Any) -> None:
        """DFlash and DSpark have no tree. Their chains are the target's inputs."""
        if batch.forward_mode.is_target_verify():
            self.step.verifies, shape = True, (len(self.step.decodes), batch.spec_info.draft_token_num)
            self.copy(roots=batch.positions.view(shape)[:, 0], tokens=batch.input_ids)

    def before_target(self, batch: Any) -> None:
        """Inputs are copied before the pass, since the scheduler may overwrite them once the pass has read them."""
        if self.step.decodes and not self.step.verifies:
            self.copy(seq_lens=batch.seq_lens, inputs=batch.input_ids)

    def after_target(self, output: Any, *_: Any) -> None:
        """The logits are still raw here. The sampler edits them in place."""
        step, logits = self.step, output.logits_output.next_token_logits
        # With several ranks, 1.0.1 may verify on a shard of the vocabulary.
        if logits is not None and logits.shape[1] == self.scheduler.model_config.vocab_size <= MAX_VOCAB:
            self.copy(logits=logits)
        if step.decodes:
            self.copy(finite=logits.isfinite().all(1))
        if step.prefills:
            self.writer.put(functools.partial(_prefilled, step.prefills), dict(step.copies), step.stream)

    def sampled(self, tokens: torch.Tensor, *_: Any) -> None:
        """Under a grammar this comes after the previous step's results, which may have released some requests."""
        ends = self.step.ends
        if decodes := {row: about for row, about in self.step.decodes.items() if about["request"] in self.admitted}:
            self.copy(committed=tokens)
            self.hand_over(lambda arrays: _decoded(decodes, arrays | _lone_roots(arrays, ends)))

    def after_verify(self, result: Any, *_: Any) -> None:
        self.copy(committed=result.next_token_ids, lengths=result.accept_lens, paths=result.accept_index)

    def after_drafter(self, output: Any, batch: Any) -> None:
        if batch.forward_mode.is_draft_extend_v2():
            self.after_draft_extend(output.logits_output)

    def after_draft_extend(self, output: Any, *_: Any) -> None:
        rows = output.hidden_states if output.next_token_logits is None else output.next_token_logits
        if rows is not None:
            self.copy(draft_finite=rows.isfinite().all(1))

    def end(self, result: Any, *_: Any) -> None:
        if self.step.verifies:
            if "committed" not in self.step.copies:
                self.copy(committed=result.next_token_ids, lengths=result.accept_lens)
            self.hand_over(functools.partial(_decoded, self.step.decodes))

    def copy(self, **tensors: torch.Tensor) -> None:
        self.step.copies |= {name: _to_host(tensor) for name, tensor in tensors.items()}

    def hand_over(self, build: Builder) -> None:
        if self.states is not None:
            slots = self.scheduler.req_to_token_pool.get_mamba_indices(self.step.rows)
            self.copy(states=self.states.index_select(1, slots))
        copies, self.step.copies = self.step.copies, {}
        self.writer.put(build, copies, self.step.stream)

    def release(self, req: Any, *_: Any) -> None:
        """Runs on the scheduler's stream, while under overlap a step that holds this request may still be running."""
        if req.rid not in self.admitted:
            return
        self.admitted.remove(req.rid)
        ending, stream = req.finished_reason or req.to_finish, self.step.stream
        reason = "preempted" if ending is None else "aborted" if type(ending).__name__ == "FINISH_ABORT" else "finished"
        length = min(req.kv.kv_committed_len, _known(req) - 1)
        size = length * sum(2 * len(keys) * keys[0][0].nbytes for keys, _ in self.caches.values())
        # The slots are noted here, as the release may rewrite them. They are read on the stream of the forward passes:
        # after the passes that wrote them, and before any that reuses them. Its next pass makes the same wait anyway.
        table = self.scheduler.req_to_token_pool.req_to_token
        slots = table[req.kv.req_pool_idx, :length].to(torch.int64, copy=True)
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
            slots.record_stream(stream)
        with torch.cuda.stream(stream):
            copies = {name: _gather(halves, slots) for name, halves in self.caches.items() if size <= MAX_KV_BYTES}
        about = {"event": "released", "step": self.step.number, "request": req.rid, "reason": reason}
        self.writer.put(lambda kv: [about | {"kv": {name: _encoded(kv[name]) for name in kv}}], copies, stream)


def _engine(name: str) -> Any:
    return importlib.import_module(f"sglang.srt.{name}")


def _known(req: Any) -> int:
    return len(req.origin_input_ids) + len(req.output_ids)


def _buffers(pool: Any) -> list[Any]:
    """The keys and the values of each layer, as [slots, kv_heads, head_dim]. Empty unless the pool is that plain."""
    if type(pool).__name__ == "HybridLinearKVPool":
        pool = pool.full_kv_pool
    if type(pool).__name__ == "MLATokenToKVPool":  # One vector a position, whose halves stand for K and V.
        halves = list(zip(*(layer.chunk(2, -1) for layer in pool.kv_buffer), strict=True))
    elif (
        type(pool).__name__ == "MHATokenToKVPool" and pool.kv_cache_layout == "nhd" and pool.head_dim == pool.v_head_dim
    ):
        halves = [pool.k_buffer, pool.v_buffer]
    else:
        return []
    return halves if halves[0][0].dtype in (torch.float32, torch.float16, torch.bfloat16) else []


def _states(table: Any) -> torch.Tensor | None:
    """[layers, slots, heads, value size, key size]. None if they are large, or kept as logs to replay."""
    cache = getattr(getattr(table, "mamba_pool", None), "mamba_cache", None)
    if cache is None or getattr(cache, "replayssm_d", None) is not None or cache.temporal.ndim != 5:
        return None
    states: torch.Tensor = cache.temporal
    return states if 0 < states[:, 0].nbytes <= MAX_STATE_BYTES else None


def _gather(halves: list[Any], slots: torch.Tensor) -> torch.Tensor:
    stacks = [torch.stack([layer.index_select(0, slots) for layer in half]) for half in halves]
    return _to_host(torch.stack(stacks, dim=1))


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    """From a GPU this goes into pinned memory, and is valid only after an event that is recorded later."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _arrived(build: Builder, copies: Tensors, event: Any) -> tuple[Builder, Arrays]:
    if event is not None:
        event.synchronize()
    widened = {name: copy.float() if copy.dtype == torch.bfloat16 else copy for name, copy in copies.items()}
    return build, {name: copy.numpy().copy() for name, copy in widened.items()}


def _encoded(array: Any) -> Record:
    data = base64.b64encode(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def _logits(arrays: Arrays, rows: int | list[int]) -> Record | None:
    return _encoded(arrays["logits"][rows]) if "logits" in arrays else None


def _prefilled(prefills: dict[int, Record], arrays: Arrays) -> Iterator[Record]:
    return (about | {"logits": _logits(arrays, row)} for row, about in prefills.items())


def _lone_roots(arrays: Arrays, ends: list[int]) -> Arrays:
    """Describes a pass without drafts as the verification of trees that hold only their root."""
    rows, roots, tokens = np.arange(len(ends))[:, None], arrays["seq_lens"] - 1, arrays["inputs"][np.array(ends) - 1]
    links = dict.fromkeys(("children", "siblings"), np.full_like(rows, -1))
    return {"roots": roots, "tokens": tokens, "paths": rows, "lengths": np.ones(len(ends), int), **links}


def _chains(count: int, width: int) -> Arrays:
    children = np.tile([*range(1, width), -1], (count, 1))
    return {
        "children": children,
        "siblings": np.full_like(children, -1),
        "paths": np.arange(count * width).reshape(count, -1),
    }


def _decoded(decodes: dict[int, Record], arrays: Arrays) -> Iterator[Record]:
    """Each request has `width` rows. Paths count rows over the whole batch, and committed tokens lead their rows."""
    if "children" not in arrays:
        arrays = arrays | _chains(len(decodes), len(arrays["tokens"]) // len(decodes))
    width = arrays["children"].shape[1]
    for row, about in decodes.items():
        first, length = row * width, int(arrays["lengths"][row])
        path = arrays["paths"][row, :length].tolist()
        finite = {"verify": arrays["finite"][first : first + width].tolist()}
        if (drafted := arrays.get("draft_finite")) is not None:
            # A graph returns only each request's last accepted row. Rows after that one read no committed token.
            whole = len(drafted) >= len(decodes) * width
            finite["draft_extend"] = (drafted[first : first + length] if whole else drafted[row : row + 1]).tolist()
        yield about | {
            "root": int(arrays["roots"][row]),
            "tokens": arrays["tokens"][first : first + width].tolist(),
            "parents": _parents(arrays["children"][row].tolist(), arrays["siblings"][row].tolist()),
            "scores": None,
            "path": [node - first for node in path],
            "committed": arrays["committed"][first : first + length].tolist(),
            "logits": _logits(arrays, path),
            "finite": finite,
            "state": _encoded(arrays["states"][:, row]) if "states" in arrays else None,
        }


def _parents(children: list[int], siblings: list[int]) -> list[int]:
    """From each node's first child and next sibling. A node that no link reaches keeps -1, so a broken tree shows."""
    parents = [-1] * len(children)
    for parent, node in enumerate(children):
        while 0 < node < len(parents) and parents[node] == -1:
            parents[node], node = parent, siblings[node]
    return parents
