"""The exit status of `specparity`."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    UNDECIDED = 3
    """A feature was not exercised, nothing was judged, the run was cut short, or the device is missing."""
