"""Counters from a server's Prometheus page."""

import re


def counted(page: str, name: str, label: str = "") -> int:
    """The sum of the series of this name whose labels hold `label`."""
    series = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", page, re.MULTILINE)
    return round(sum(float(value) for labels, value in series if label in labels))
