"""A subject is what a run judges: an engine's driver, with the scorer, the tolerance and the prompts for it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

from specparity.engine.requests import Tokens
from specparity.engine.settings import Settings
from specparity.harness.core.protocol import Driver, Scorer
from specparity.harness.core.tolerance import Tolerance
from specparity.harness.prompts.records import Prompts

if TYPE_CHECKING:
    from specparity.harness.oracle import DraftOracle, Oracle

UNSTATED = "not stated by the engine"


class Subject(Protocol):
    @property
    def driver(self) -> Driver: ...

    @property
    def settings(self) -> Settings:
        """The usual settings, which a case's axes change."""

    @property
    def prompts(self) -> Prompts: ...

    def scorer(self, settings: Settings) -> Scorer: ...

    def tolerance(self, settings: Settings) -> Tolerance: ...

    def decode(self, tokens: Tokens) -> str:
        """The text of an output, without special tokens."""

    def environment(self) -> dict[str, str]:
        """Versions, hashes and measured noise, for the report."""

    def close(self) -> None: ...


@runtime_checkable
class HasOracle(Protocol):
    """A subject whose checkpoints the oracle can read, so that more than its outputs can be judged."""

    @property
    def bundled(self) -> bool:
        """Whether it runs the bundled models on their own prompts, so that the goldens apply."""

    def oracle(self, settings: Settings) -> Oracle: ...

    def draft_oracle(self, settings: Settings) -> DraftOracle | None: ...
