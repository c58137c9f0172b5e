"""Recorded runs: reading one, and running it again offline against today's code."""

from tailrace.replay.recording import Recording

__all__ = ["Recording"]
