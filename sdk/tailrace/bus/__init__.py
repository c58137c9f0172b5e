"""The services' side of NATS. No NATS exception leaves this package."""

from tailrace.bus.connection import Bus
from tailrace.bus.streams import connect

__all__ = ["Bus", "connect"]
