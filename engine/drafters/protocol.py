"""What the step asks of a drafter, and what a drafter is built from."""

from dataclasses import dataclass
from importlib import import_module
from typing import Protocol

from torch import Tensor

from specparity.engine.errors import InputError, insist
from specparity.engine.limits import Limits
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.model.layers import Loader
from specparity.engine.model.llama import Llama
from specparity.engine.model.storage import KVCache
from specparity.engine.rows import Batch, Span
from specparity.engine.runtime import Runtime
from specparity.engine.settings import DRAFTER_TRAITS, OWN_DRAFTER, TreeShape
from specparity.engine.tree import Tree


class Drafter(Protocol):
    taps: tuple[int, ...]
    """The target's hidden states that it reads."""
    shifted: bool
    """Whether its cache's slot i depends on token i + 1."""
    extra_rows: int
    """The most rows that it adds to a request's share of a batch."""

    @property
    def cache(self) -> KVCache | None: ...

    def extend(self, batch: Batch, span: Span, features: Tensor, last: Tensor) -> Tensor:
        """Catches up with the rows that the target read from `batch.lengths` on, given their `features` [T, F].

        A request's rows after offset `last` [B] are filler. `batch.tokens` already holds the token after that one.
        Returns something of every row that it computed.
        """

    def draft(self, batch: Batch) -> Tree: ...


@dataclass(frozen=True)
class DraftContext:
    runtime: Runtime
    limits: Limits
    shape: TreeShape
    target: Llama
    checkpoint: Checkpoint | None

    def loader(self) -> Loader:
        if self.checkpoint is None:
            raise InputError("this drafter needs a checkpoint, and none was given")
        return Loader(self.checkpoint, self.runtime)


def load_drafter(name: str, context: DraftContext) -> Drafter:
    module = "draft_model" if name == OWN_DRAFTER else name
    insist(DRAFTER_TRAITS[name].bundled, f"the reference engine has no drafter={name}")
    drafter: Drafter = import_module(f"specparity.engine.drafters.{module}").load(context)
    return drafter
