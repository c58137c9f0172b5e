"""Free loopback ports."""

import random
import socket

LOOPBACK = "127.0.0.1"

# Below the range from which systems number outgoing connections, any of which could otherwise
# take a port while its server is starting or restarting.
CANDIDATES = range(15_000, 32_000)
_random = random.SystemRandom()
_handed_out: set[int] = set()


def free_port(preferred: int | None = None) -> int:
    """`preferred` if nothing listens there, else a port that this process has not used before."""
    port = preferred
    while port is None or not is_free(port):
        port = _random.choice(CANDIDATES)
        if port in _handed_out:
            port = None
    _handed_out.add(port)
    return port


def is_free(port: int) -> bool:
    try:
        # Like the servers, this sets SO_REUSEADDR, so closed connections do not count.
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True
