"""From options to the subject that they name."""

from specparity.engine.errors import insist
from specparity.harness.checks.subject import Subject
from specparity.harness.core.options import Options
from specparity.harness.drivers.served.config import load_config


def open_subject(options: Options) -> Subject:
    """The subject that the options name. The oracle is imported late, as a run against a baseline needs no torch."""
    insist(options.outside or not options.oracle, "--oracle is for a server: name it with --engine and --candidate")
    config = load_config(options) if options.outside else None
    if config and not config.by_oracle:
        from specparity.harness.judging.by_baseline import BaselineSubject

        return BaselineSubject(config)
    from specparity.harness.judging.by_oracle import reference_subject, served_subject

    return served_subject(config) if config else reference_subject(options)
