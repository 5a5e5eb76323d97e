"""Counters from a server's Prometheus page."""

import re

_RANK = re.compile(r'\b(tp|pp|moe_ep)_rank="\d+"')


def counted(page: str, name: str, label: str = "") -> int:
    """The sum of the series of this name whose labels hold `label`.

    SGLang counts one event on every rank of a replica, so series that differ only in their rank count once.
    """
    counts: dict[str, float] = {}
    for labels, value in re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", page, re.MULTILINE):
        if label in labels:
            replica = _RANK.sub("", labels)
            counts[replica] = max(counts.get(replica, 0), float(value))
    return round(sum(counts.values()))
