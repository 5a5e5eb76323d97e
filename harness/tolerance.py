"""How far a correct engine may be from its reference."""

from dataclasses import dataclass

FALSE_ALARM_RATE = 1e-3
"""The chance that a whole run fails a correct engine in any statistical test."""
MAX_STATISTICAL_TESTS = 1000
TEST_ALPHA = FALSE_ALARM_RATE / MAX_STATISTICAL_TESTS


@dataclass(frozen=True)
class Tolerance:
    logprob: float
    """The largest error of a logit or a logprob."""
    regret: float
    """The most by which a greedy token's logprob may fall short of the reference's best."""
    scale: float = 0.0
    """The scale of the Laplace noise on a margin, which bounds the summed regret. Zero turns that test off."""
    kv: float = 0.0
    """The largest error of a cached key or value."""
    between_settings: float | None = None
    """How far the same engine's logits may move with its settings: 0 is bit for bit, None is as far as noise."""

    @property
    def exact(self) -> bool:
        """No token may differ from the reference's."""
        return self.regret == 0
