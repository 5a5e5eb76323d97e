"""Other people's engines as the subject of a run. Importing this needs no torch and no network."""

from typing import Protocol, runtime_checkable

from specparity.harness.options import Options
from specparity.harness.outside.config import load_config
from specparity.harness.subject import Subject


@runtime_checkable
class Turns(Protocol):
    """A subject whose servers cannot all be up at once, so that it defers cases."""

    def begin_case(self, case_id: str) -> None:
        """Before every attempt at a case."""

    def next_turn(self) -> None:
        """Before each new round over the deferred cases."""


def open_subject(options: Options) -> Subject:
    """Start or reach the engines, refuse a pair of different models, and measure the noise."""
    config = load_config(options)
    if config.bundled:
        from specparity.harness.outside.bundled import BundledSubject

        return BundledSubject(config)
    from specparity.harness.outside.subject import OutsideSubject

    return OutsideSubject(config)


def settable_axes(options: Options) -> frozenset[str]:
    """The fields of `Settings` that the candidate's command can set."""
    command = load_config(options).candidate.command
    return frozenset() if command is None else command.axes


__all__ = ["Turns", "open_subject", "settable_axes"]
