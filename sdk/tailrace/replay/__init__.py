"""Recorded runs: reading one, replaying it against today's code, and the deploy gate."""

from tailrace.replay.divergence import Divergence
from tailrace.replay.gate import Blocker, GateReport, check
from tailrace.replay.playing import Replay, replay, replay_sync
from tailrace.replay.recording import Recording

__all__ = [
    "Blocker",
    "Divergence",
    "GateReport",
    "Recording",
    "Replay",
    "check",
    "replay",
    "replay_sync",
]
