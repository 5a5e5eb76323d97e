"""The definition of correct: plain torch, one sequence at a time, and no computation shared with the engine."""

from specparity.harness.oracle.drafting import DraftOracle, accepted_path, accepted_per_step, drafter_kind
from specparity.harness.oracle.oracle import Oracle, Reading
from specparity.harness.oracle.tree import Proposal

__all__ = ["DraftOracle", "Oracle", "Proposal", "Reading", "accepted_path", "accepted_per_step", "drafter_kind"]
