"""What the user asked to have judged. The command line and the pytest plugin both build this."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    dtype: str | None = None
    backend: str | None = None
    attention: str | None = None
    full: bool = False
    seed: int = 0
    model: str | None = None
    draft: str | None = None
    engine: str | None = None
    """None is the reference engine."""
    baseline: str | None = None
    candidate: str | None = None
    candidate_args: str | None = None
    config: Path | None = None
    recording: Path | None = None
    prompts: Path | None = None
    precision: str | None = None
    assume_speculation: bool = False
    allow_flush: bool = False
    timeout: float = 120.0
    """Seconds after which a silent engine counts as hung."""
    logs: Path | None = None
    """Where the logs of servers that the harness starts are kept."""
    faults: tuple[str, ...] = ()

    @property
    def outside(self) -> bool:
        return self.engine is not None or self.config is not None
