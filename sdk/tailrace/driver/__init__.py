"""The one driver: it carries out the engine's commands through the ports."""

from tailrace.driver.host import Host, Hosted
from tailrace.driver.loop import claim, drive

__all__ = ["Host", "Hosted", "claim", "drive"]
