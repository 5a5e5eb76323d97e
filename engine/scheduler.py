"""Continuous batching: who runs in the next step, who is admitted, and who must give way."""

from collections import deque
from collections.abc import Callable

from specparity.engine.cache.prefixes import Caches
from specparity.engine.limits import Limits
from specparity.engine.model.lora import LoraSlots
from specparity.engine.sequence import Chunk, Lease, Plan, Sequence
from specparity.engine.settings import Settings
from specparity.engine.trace import Ending


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        limits: Limits,
        caches: Caches,
        loras: LoraSlots,
        on_admit: Callable[[Lease], None],
        on_release: Callable[[Lease, Ending], None],
    ) -> None:
        self.limits, self.caches, self.loras = limits, caches, loras
        self.shape, self.chunk_size = settings.shape, settings.chunk_size
        self.on_admit, self.on_release = on_admit, on_release
        self.waiting: deque[Sequence] = deque()
        self.running: list[Lease] = []
        """Oldest first."""
        self.free_seats = list(range(limits.seats - 1, 0, -1))

    def schedule(self) -> Plan:
        plan, running = Plan(), list(self.running)
        budget = self.limits.token_budget - self.shape.num_draft_tokens * sum(lease.decoding for lease in running)
        for lease in running:
            if lease.live and lease.decoding:
                self.schedule_decode(lease, plan)
            elif lease.live and (size := self.chunk_length(lease, budget)) and self.make_room(lease, size):
                budget -= self.schedule_chunk(lease, size, plan)
        # Admitting in a step that preempted would take back the room that was just made.
        while all(lease.live for lease in running) and (chunk := self.admit(budget)):
            budget -= self.schedule_chunk(*chunk, plan)
        return plan

    def longest(self, lease: Lease) -> int:
        """How many positions the target may hold once the steps in flight are done."""
        return max(lease.settled, lease.prefilled) + lease.steps_in_flight * (self.shape.num_steps + 1)

    def schedule_decode(self, lease: Lease, plan: Plan) -> None:
        surely_done = len(lease.sequence.tokens) + lease.tokens_in_flight >= lease.sequence.limit
        if not surely_done and self.make_room(lease, 0):
            plan.decodes.append(lease)
            lease.steps_in_flight += 1
            lease.tokens_in_flight += 1

    def chunk_length(self, lease: Lease, budget: int) -> int:
        remaining = lease.prefill_end - lease.prefilled
        if self.chunk_size is None:
            return remaining if remaining <= budget else 0
        return max(0, min(remaining, self.chunk_size, budget))

    def schedule_chunk(self, lease: Lease, size: int, plan: Plan) -> int:
        start, lease.prefilled = lease.prefilled, lease.prefilled + size
        emits = lease.decoding and lease.prefill_end == len(lease.sequence.tokens)
        lease.tokens_in_flight += emits
        plan.chunks.append(Chunk(lease, start, lease.prefilled, emits))
        return size

    def reserve(self, lease: Lease, rows: int) -> bool:
        return self.caches.reserve(lease, self.longest(lease) + rows + self.limits.lookahead)

    def make_room(self, lease: Lease, rows: int) -> bool:
        """Preempts the youngest until the lease's step fits. False if that was the lease itself."""
        while lease.live and not self.reserve(lease, rows):
            self.preempt(self.running[-1])
        return lease.live

    def preempt(self, lease: Lease) -> None:
        self.release(lease, "preempted")
        self.waiting.appendleft(lease.sequence)

    def admit(self, budget: int) -> tuple[Lease, int] | None:
        """Seats the first waiting request, and says how long its first chunk is."""
        if not self.waiting or not self.free_seats:
            return None
        sequence = self.waiting[0]
        adapter_slot = self.loras.acquire(sequence.adapter, {lease.adapter_slot for lease in self.running})
        if adapter_slot is None:
            return None
        hit = self.caches.hit(sequence)
        lease = Lease(sequence, self.free_seats[-1], adapter_slot, sequence.prefill_end, prefilled=hit, settled=hit)
        self.caches.attach(lease)
        size = self.chunk_length(lease, budget)
        if not size or not self.reserve(lease, size):
            self.caches.release(lease)
            return None
        self.waiting.popleft()
        self.free_seats.pop()
        self.running.append(lease)
        self.on_admit(lease)
        return lease, size

    def release(self, lease: Lease, ending: Ending) -> None:
        """Safe while a step is in flight: the device finishes that step before it sees the next owner's."""
        self.on_release(lease, ending)
        lease.live = False
        self.running.remove(lease)
        self.caches.release(lease)
        self.free_seats.append(lease.seat)
