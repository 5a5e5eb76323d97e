"""From options to the subject that they name."""

from specparity.harness.options import Options
from specparity.harness.subject import Subject


def open_subject(options: Options) -> Subject:
    if options.outside:
        from specparity.harness import outside

        return outside.open_subject(options)
    from specparity.harness.inside import ReferenceSubject

    return ReferenceSubject(options)
