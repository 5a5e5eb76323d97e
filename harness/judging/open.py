"""From options to the subject that they name. Importing this needs no torch and no network."""

from typing import Protocol, runtime_checkable

from specparity.harness.checks.subject import Subject
from specparity.harness.core.options import Options
from specparity.harness.drivers.served.config import load_config


@runtime_checkable
class Turns(Protocol):
    """A subject whose servers cannot all be up at once, so that it defers cases."""

    def begin_case(self, case_id: str) -> None:
        """Before every attempt at a case."""

    def next_turn(self) -> None:
        """Before each new round over the deferred cases."""


def open_subject(options: Options) -> Subject:
    if options.outside and not (config := load_config(options)).bundled:
        from specparity.harness.judging.by_baseline import OutsideSubject

        return OutsideSubject(config)
    from specparity.harness.judging.by_oracle import BundledSubject, ReferenceSubject

    return BundledSubject(config) if options.outside else ReferenceSubject(options)
