"""A port for a server that will bind it only after it has loaded its model."""

import random
import socket
from urllib.parse import urlsplit

from specparity.harness.verdicts import EngineError

CHOICES = range(20000, 32000)
"""Below the ports that the kernel hands out to other programs in the meantime, which start at 32768 on Linux."""


def reserve() -> socket.socket:
    """A UDP socket with the number of a free TCP port. While it is open, no other run picks that number."""
    for port in random.SystemRandom().sample(CHOICES, 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            return claim
        except OSError:
            claim.close()
    raise EngineError(f"no port from {CHOICES.start} to {CHOICES.stop - 1} is free; give the server's `url`")


def listening(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 2).close()
    except OSError:
        return False
    return True
