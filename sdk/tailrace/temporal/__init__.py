"""Runs from Temporal workflows. The journal stays the truth, and the history holds only ids."""

from tailrace.models.extras import needs_extra

with needs_extra("temporal", "tailrace.temporal"):
    from tailrace.temporal.activities import Task
    from tailrace.temporal.awaiting import run_agent
    from tailrace.temporal.messages import ApprovalSignal, Progress, TaskRef
    from tailrace.temporal.plugin import TailracePlugin
    from tailrace.temporal.starting import signal_approval, start_workflow
    from tailrace.temporal.stepped import SteppedRun

from tailrace_schemas.stepping import Position

__all__ = [
    "ApprovalSignal",
    "Position",
    "Progress",
    "SteppedRun",
    "TailracePlugin",
    "Task",
    "TaskRef",
    "run_agent",
    "signal_approval",
    "start_workflow",
]
