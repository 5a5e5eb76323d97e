"""Calls on threads that do not keep the process alive, since an engine may never answer."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class OneThread:
    """Runs its work in order, on the same thread. Some engines, such as MLX, belong to the thread that loaded them."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        started(self._serve)

    def started(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put(partial(_run, work, future))
        return future

    def end(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        for work in iter(self._queue.get, None):
            work()


def thread_of(client: object, new: OneThread | None = None) -> OneThread:
    """The client's own thread. A client that has none yet gets `new`, or a fresh one."""
    if "_specparity_thread" not in vars(client):
        vars(client)["_specparity_thread"] = new or OneThread()
    thread: OneThread = vars(client)["_specparity_thread"]
    return thread


def started(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=copy_context().run, args=(_run, work, future), daemon=True).start()
    return future


def _run(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def results(futures: Iterable[Future[T]]) -> list[T]:
    """The futures' results. It waits for all before raising, so that no request still runs in the next case."""
    futures = list(futures)
    wait(futures)
    return [future.result() for future in futures]


_gate: ContextVar[list[threading.Barrier] | None] = ContextVar("gate", default=None)


def gated(work: Callable[[], T], gate: threading.Barrier) -> T:
    """Runs `work`, whose first POST holds its last byte back until the gate's other requests are as far."""
    _gate.set([gate])
    return work()


def take_gate() -> threading.Barrier | None:
    return gates.pop() if (gates := _gate.get()) else None
