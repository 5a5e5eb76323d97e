"""What passes between the harness and an outside engine's client."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

from specparity.engine.requests import Request, Sampling
from specparity.harness.verdicts import EngineError

Row = tuple[tuple[int, float], ...]
"""The likeliest tokens at one position: their ids, with their logprobs."""


class Refused(EngineError):
    """The engine rejected one request and lives on."""


class Stalled(EngineError):
    """The engine did not answer in time."""


def fresh_cache() -> str:
    """A cache key that no earlier call has had, in this run or another."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Call:
    request: Request
    adapter: str | None = None
    """One of `EngineInfo.adapters`. None is the base model."""
    cache: str | None = None
    """A request may reuse the prefixes of earlier calls with the same key, and of no others. None reuses nothing."""

    @property
    def shaped(self) -> bool:
        """Whether the request changes the model's own scores."""
        request = self.request
        return request.sampling.penalized or bool(request.options) or request.constraint is not None

    def asking(self, **changes: Any) -> "Call":
        return replace(self, request=replace(self.request, **changes))

    def unshaped(self) -> "Call":
        return self.asking(sampling=Sampling(), options=(), constraint=None)
