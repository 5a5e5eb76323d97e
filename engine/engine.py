"""The engine: its parts, its step loop, and what a client may ask of it."""

import secrets
from dataclasses import replace

import torch

from specparity.engine.assembly import build_caches
from specparity.engine.drafters.protocol import DraftContext, load_drafter
from specparity.engine.errors import insist
from specparity.engine.graphs.runner import GraphRunner
from specparity.engine.limits import Limits
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.llama import Llama
from specparity.engine.model.lora import LoraAdapter
from specparity.engine.ranks.single import Ranks
from specparity.engine.recorder import Recorder
from specparity.engine.requests import Acceptance, Output, Request, Tokens
from specparity.engine.rows import Batch, Span
from specparity.engine.runtime import Download, Runtime
from specparity.engine.sampling.sampler import Sampler
from specparity.engine.scenario import CacheName
from specparity.engine.scheduler import Scheduler
from specparity.engine.seats import Seats
from specparity.engine.sequence import Chunk, Lease, Plan, Sequence
from specparity.engine.settings import Settings
from specparity.engine.settling import InFlight, Settler
from specparity.engine.stops import Stops
from specparity.engine.target import Target
from specparity.engine.trace import Admitted, Ending, Launched, Released, Settled
from specparity.engine.warmup import WarmUp
from specparity.engine.worker import Result, Worker


def _rows(routing: Download[torch.Tensor] | None) -> tuple[Tokens, ...] | None:
    return None if routing is None else tuple(map(tuple, routing.wait().tolist()))


class Engine:
    @torch.inference_mode()
    def __init__(
        self,
        settings: Settings,
        target: Checkpoint,
        draft: Checkpoint | None,
        trace: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings, self.recorder = settings, Recorder(trace)
        ranks = self.ranks = ranks or Ranks()
        insist(ranks.count == settings.num_ranks, f"the settings need {settings.num_ranks} ranks, not {ranks.count}")
        runtime = self.runtime = replace(Runtime.of(settings), ranks=ranks)
        limits = self.limits = Limits.of(settings, target.size("max_position_embeddings"))
        model = Llama(ranks.share(target), runtime, limits.positions, ranks.stage)
        context = DraftContext(runtime, limits, settings.shape, model, draft and ranks.share(draft))
        drafter = ranks.seat_drafter(load_drafter(settings.drafter, context), context) if settings.drafter else None
        self.drafter = drafter
        self.target = Target(model, settings, limits, drafter.taps if drafter else ())
        self.caches = build_caches(settings, limits, self.target, drafter, self.recorder)
        self.seats = Seats(runtime, limits, self.caches)
        self.sampler = Sampler(runtime, limits.seats, model.vocab_size)
        self.graphs = GraphRunner(runtime, settings, self.recorder)
        self.worker = Worker(self.target, drafter, self.seats, self.sampler, self.graphs)
        self.scheduler = Scheduler(settings, limits, self.caches, self.target.loras, self.on_admit, self.on_release)
        self.stops = Stops(target.eos_tokens, target.tokenizer.decode if target.tokenizer else None)
        self.settler = Settler(self.scheduler, self.stops, self.recorder)
        self.adapters: dict[str, LoraAdapter] = {}
        self.sequences: dict[str, Sequence] = {}
        self.in_flight: InFlight | None = None
        self.steps = 0

        warm_up = self.warm_up = WarmUp(self.worker, limits)
        if settings.warmup:
            warm_up.run_every_size()
        warm_up.capture_graphs()

    @property
    def busy(self) -> bool:
        """Replicas vote on this, so they must all ask equally often."""
        return self.ranks.any_busy(bool(self.scheduler.waiting or self.scheduler.running or self.in_flight))

    @torch.inference_mode()
    def step(self) -> None:
        """With overlap, a step is settled only after the next one has been launched."""
        self.steps = self.recorder.step = self.steps + 1
        plan = self.scheduler.schedule()
        with self.ranks.in_step(plan, self.warm_up):
            launched = self.launch(plan) if plan else None
        if self.settings.overlap:
            launched, self.in_flight = self.in_flight, launched
        if launched:
            self.recorder.step = launched.step
            self.settler.settle(launched)
            self.recorder.emit(Settled)
        self.report_pages()

    def launch(self, plan: Plan) -> InFlight:
        chunks = tuple((chunk.lease.request.id, chunk.start, chunk.end) for chunk in plan.chunks)
        self.recorder.emit(Launched, chunks, tuple(lease.request.id for lease in plan.decodes))
        results = (
            self.prefill(plan.chunks) if plan.chunks else None,
            self.decode(plan.decodes) if plan.decodes else None,
        )
        return InFlight(self.steps, plan, Download(self.runtime, results))

    def batch(self, leases: list[Lease], static: bool) -> tuple[list[Sequence], Batch, bool]:
        adapters = [lease.adapter_slot for lease in leases]
        positions = self.limits.positions if static else self.seats.reach(leases)
        batch = self.seats.batch([lease.seat for lease in leases], adapters, positions)
        return [lease.sequence for lease in leases], batch, any(adapters)

    def prefill(self, chunks: list[Chunk]) -> Result:
        sequences, batch, lora = self.batch([chunk.lease for chunk in chunks], static=False)
        span = Span.of(self.runtime, tuple(chunk.end - chunk.start for chunk in chunks))
        return self.worker.prefill(sequences, batch, span, [chunk.emits for chunk in chunks], lora)

    def decode(self, leases: list[Lease]) -> Result:
        return self.worker.decode(*self.batch(leases, static=self.graphs.size_for(len(leases)) is not None))

    def on_admit(self, lease: Lease) -> None:
        sequence = lease.sequence
        if sequence.cached_tokens is None:
            sequence.cached_tokens = lease.settled
        self.seats.admit(lease)
        self.sampler.masks.admit(lease)
        if self.target.states:
            saved = self.caches.pools["state"].held(lease.seat)[0] if lease.settled else None
            self.target.states.resume(lease.seat, saved)
        self.recorder.emit(Admitted, lease.request.id, len(sequence.tokens), lease.settled)

    def on_release(self, lease: Lease, ending: Ending) -> None:
        def slots(name: CacheName) -> torch.Tensor:
            return self.seats.slots(name, [lease.seat], lease.settled)[0]

        routing = None
        if self.target.model.routing_width:
            routing = lease.sequence.routing = Download(self.runtime, self.target.routing[slots("target")])
        if self.recorder.on:
            kv = {"target": self.target.cache.read(slots("target"))}
            if self.drafter and self.drafter.cache:
                kv["draft"] = self.drafter.cache.read(slots("draft"))
            request, download = lease.request.id, Download(self.runtime, kv)
            self.recorder.emit_later(
                Released,
                lambda: (request, ending, {name: one.numpy() for name, one in download.wait().items()}, _rows(routing)),
            )

    def report_pages(self) -> None:
        for pool in self.caches.pools.values() if self.recorder.on else ():
            pool.report({lease.request.id: lease.seat for lease in self.scheduler.running})

    def submit(self, request: Request) -> None:
        limit = min(len(request.prompt) + request.max_new_tokens, self.limits.max_len)
        self.check(request, limit)
        given = request.sampling.seed
        seed = secrets.randbits(63) if given is None else given % (1 << 63)
        adapter = self.adapters[request.adapter] if request.adapter else None
        self.sequences[request.id] = sequence = Sequence(request, adapter, seed, limit, list(request.prompt))
        self.scheduler.waiting.append(sequence)

    def check(self, request: Request, limit: int) -> None:
        name, length, vocab_size = f"request {request.id!r}", len(request.prompt), self.target.model.vocab_size
        insist(request.id not in self.sequences, f"{name} was already submitted")
        insist(length < limit, f"{name} can never fit: its {length} tokens leave no room in max_model_len={limit}")
        for pool in self.caches.pools.values():
            needed = pool.pages_for(limit + self.limits.overshoot)
            insist(needed <= pool.total, f"{name} can never fit: it needs {needed} {pool.name} pages of {pool.total}")
        constrained = (
            token for edges in (request.constraint.edges if request.constraint else ()) for token, _ in edges
        )
        stray = [token for token in (*request.prompt, *constrained) if not 0 <= token < vocab_size]
        insist(not stray, f"{name} holds token {stray[:1]}, outside the vocabulary of {vocab_size}")
        insist((request.logprobs or 0) <= vocab_size, f"{name} asks for more logprobs than there are tokens")
        insist(
            request.adapter in (None, *self.adapters), f"{name} names adapter {request.adapter!r}, which is not loaded"
        )
        insist(not request.stop_strings or self.stops.decode, f"{name} has stop strings, but the model no tokenizer")
        insist(not request.options, f"{name} has options of another engine")

    @torch.inference_mode()
    def abort(self, request_id: str) -> None:
        sequence = self.sequences[request_id]
        if sequence.finish_reason:
            return
        sequence.finish_reason = "abort"
        if sequence in self.scheduler.waiting:
            self.scheduler.waiting.remove(sequence)
        else:
            lease = next(lease for lease in self.scheduler.running if lease.sequence is sequence)
            self.scheduler.release(lease, "aborted")
        self.report_pages()

    @torch.inference_mode()
    def evict(self, cache: CacheName, keep: int) -> None:
        if pool := self.caches.pools.get(cache):
            pool.evict([page for page in pool.idle if pool.blocks[page][1] > keep], "asked")

    def load_adapter(self, name: str, checkpoint: Checkpoint) -> None:
        """Requests that were submitted under this name before keep the adapter that they had."""
        insist(self.settings.max_loras, f"adapter {name!r} cannot be loaded without max_loras")
        share = self.ranks.share_of_adapter(checkpoint)
        self.adapters[name] = LoraAdapter(share, self.target.model.adaptable, self.settings.max_lora_rank)

    def unload_adapter(self, name: str) -> None:
        insist(self.adapters.pop(name, None), f"adapter {name!r} is not loaded")

    def output(self, request_id: str) -> Output:
        """Takes a finished request's output."""
        sequence = self.sequences.pop(request_id)
        request, per_step = sequence.request, tuple(sequence.accept_lengths)
        assert sequence.finish_reason is not None
        return Output(
            tokens=tuple(sequence.output),
            finish_reason=sequence.finish_reason,
            text=self.stops.text(sequence),
            logprobs=None if request.logprobs is None else tuple(sequence.logprobs),
            top_logprobs=None if request.logprobs is None else tuple(sequence.top_logprobs),
            prompt_logprobs=tuple(sequence.prompt_logprobs) if request.prompt_logprobs else None,
            cached_tokens=sequence.cached_tokens,
            acceptance=Acceptance(sum(per_step), sequence.drafted, per_step) if self.drafter else None,
            routing=_rows(sequence.routing),
        )
