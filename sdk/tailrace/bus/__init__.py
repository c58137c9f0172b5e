"""The services' side of NATS. No NATS exception leaves this package."""

from tailrace.bus.connection import Bus
from tailrace.bus.streams import connect, connect_pool, connect_service

__all__ = ["Bus", "connect", "connect_pool", "connect_service"]
