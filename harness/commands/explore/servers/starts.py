"""The settings that `explore` starts servers with. It draws only those that the configuration has flags for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations_with_replacement, islice
from typing import Any

from specparity.engine.errors import InputError
from specparity.engine.settings import DRAFTER_TRAITS, Settings
from specparity.harness.commands.explore.settings import SeededRandom
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.drivers.served.config import ServersConfig

_TRIES: dict[str, tuple[Any, ...]] = {
    "num_steps": (1, 2, 2, 3, 4, 5),
    "topk": (1, 2, 4, 4),
    "page_size": (1, 1, 4, 16),
    "chunk_size": (None, 16, 16, 32),
    "max_total_tokens": (None, None, 256, 1024),
    "max_loras": (None, None, 2),
    "graph_sizes": (None, (4,), (1, 3)),
    **dict.fromkeys(("graphs", "overlap", "prefix_cache", "lora_specialization"), (True, True, True, False)),
}
"""Several ranks are left out, since they need several devices."""
_OF_FAMILIES = {"chunk_size": (None, 16, 64, 128)}
"""A recurrent state is saved every 64 tokens, and under smaller chunks some engines save none."""
_BY_NAME = ("drafter", "backend")
_CANDIDATES, _DRAWS = 4, 200


class Starts:
    """`spoilt` tells the settings that provoke a known bug. They come seldom, as that bug may mask another."""

    def __init__(self, config: ServersConfig, choose: SeededRandom, spoilt: Callable[[Settings], bool]) -> None:
        self._usual, self._command = config.settings, config.candidate.command
        self._choose, self._spoilt = choose, spoilt
        flags = self._command.flags if self._command else {}
        named = {name: tuple(one for one in flags.get(name, ()) if one not in ("other", "none")) for name in _BY_NAME}
        tries = _TRIES | (_OF_FAMILIES if config.family else {}) | named
        self.values = {name: values for name, values in tries.items() if values and name in config.axes}
        self._seen: set[object] = set()

    def draw(self, count: int) -> list[Settings]:
        """Up to that many, all different. Each is the one of a few that has the most new pairs of values."""
        drawn = []
        for _ in range(count):
            candidates = list(islice(self._valid(), _CANDIDATES))
            if not self._choose.one_in(4):
                candidates = [one for one in candidates if not self._spoilt(one)] or candidates
            drawn.append(max(candidates, key=lambda one: len(self._pairs(one) - self._seen), default=self._usual))
            self._seen |= self._pairs(drawn[-1])
        return list(dict.fromkeys(drawn))

    def _pairs(self, settings: Settings) -> set[object]:
        """A feature that is off meets no other."""
        values = [(name, getattr(settings, name)) for name in self.values]
        on = [(name, value) for name, value in values if value is True or value not in (None, 0, 1)]
        return set(combinations_with_replacement(on, 2))

    def _valid(self) -> Iterator[Settings]:
        for _ in range(_DRAWS if self._command else 0):
            values: dict[str, Any] = {name: self._choose.among(tries) for name, tries in self.values.items()}
            traits = DRAFTER_TRAITS.get(str(values.get("drafter", self._usual.drafter)))
            if not (traits and traits.trees):
                values.pop("topk", None)
            if values.keys() & {"topk", "num_steps"}:
                values["num_draft_tokens"] = None
            with suppress(InputError, Unsupported):
                settings = replace(self._usual, **values)
                if self._command and self._command.render(settings):
                    yield settings
