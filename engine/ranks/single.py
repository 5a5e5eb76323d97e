"""What loading and the step loop ask of the ranks. These are the forms for a rank that is alone, and do nothing."""

from contextlib import AbstractContextManager, nullcontext

from specparity.engine.drafters.protocol import DraftContext, Drafter
from specparity.engine.model.checkpoint import Checkpoint
from specparity.engine.peers import Peers, Stage
from specparity.engine.sequence import Plan
from specparity.engine.warmup import WarmUp


class Ranks(Peers):
    count = 1
    stage = Stage()
    """Of the target."""

    def share(self, model: Checkpoint) -> Checkpoint:
        return model

    def share_of_adapter(self, adapter: Checkpoint) -> Checkpoint:
        return adapter

    def seat_drafter(self, drafter: Drafter, context: DraftContext) -> Drafter:
        return drafter

    def any_busy(self, busy: bool) -> bool:
        return busy

    def in_step(self, plan: Plan, dummies: WarmUp) -> AbstractContextManager[None]:
        """Surrounds a launch with the dummy passes that keep this replica in step with the others."""
        return nullcontext()
