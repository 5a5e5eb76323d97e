"""Calls on threads that do not keep the process alive, since an engine may never answer."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def started(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def results(futures: Iterable[Future[T]]) -> list[T]:
    """Waits for all before raising, so that no request is still running when the next case begins."""
    futures = list(futures)
    wait(futures)
    return [future.result() for future in futures]
