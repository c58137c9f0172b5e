"""Looking a host up under a policy, for connections that `fetch` does not make."""

import asyncio
import socket

from tailrace.egress.policy import EgressPolicy


async def checked_addresses(policy: EgressPolicy, host: str, port: int) -> list[str]:
    """Use just these, so that no second lookup can differ. Raises EgressDenied or OSError."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = [str(address[0]) for *_, address in found]
    for address in addresses:
        policy.check_address(host, address)
    return addresses
