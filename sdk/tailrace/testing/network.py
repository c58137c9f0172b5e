"""The switch that forbids the network."""

from collections.abc import Iterator
from contextlib import contextmanager

from tailrace.watchdog import Act, watching

_LOOPBACK = {"localhost", "127.0.0.1", "::1"}


class NetworkForbidden(AssertionError):
    """Not an OSError, which a client would take for an outage and try again."""


@contextmanager
def forbid_network(*allow: str) -> Iterator[None]:
    """No connection or lookup is made, in any thread, except to these hosts and Unix sockets.

    A run turns a tool's exception into a result, so an attempt is raised again on leaving.
    """
    allowed = {*allow, *(_LOOPBACK if _LOOPBACK.intersection(allow) else ())}
    tried: dict[str, None] = {}

    def refuse(act: Act, host: str) -> None:
        if act == "network" and host not in allowed:
            tried[host] = None
            raise _forbidden(host)

    try:
        with watching(refuse):
            yield
    except Exception as error:
        if not tried or isinstance(error, NetworkForbidden):
            raise
        raise _forbidden(", ".join(tried)) from error
    if tried:
        raise _forbidden(", ".join(tried))


def _forbidden(hosts: str) -> NetworkForbidden:
    return NetworkForbidden(
        f"The network is forbidden, and the code tried to reach {hosts}. Use a ScriptedModel, a "
        "FakeTool or a Cassette, or allow the address."
    )
