"""An LRU cache of results, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """The newest result always stays, whatever its size."""

    def __init__(self, megabytes: int) -> None:
        self._room = megabytes << 20
        self._results: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        if key not in self._results:
            return None
        self._results.move_to_end(key)
        return self._results[key][0]

    def put(self, key: Hashable, result: T, size: int) -> T:
        if key in self._results:
            self._room += self._results.pop(key)[1]
        self._results[key] = (result, size)
        self._room -= size
        while self._room < 0 and len(self._results) > 1:
            self._room += self._results.popitem(last=False)[1][1]
        return result
