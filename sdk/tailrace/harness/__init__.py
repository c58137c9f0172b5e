"""Coding agents as governed runs. See docs/coding-agents.md.

    coder = coding_agent("coder", role="implementation")  # Agent[CodingTask, CodingOutcome]
    reviewer = coding_agent("reviewer", role="review", answer=Verdict)  # CodingOutcome[Verdict]

    @coder.authorize  # Needed once the run is tainted, as for any tool that writes or sends.
    def may_work(ctx: ToolContext[None], task: CodingTask) -> bool: ...

It also takes `profile=`, `instructions=` (text), `secret=` (the name of git's token), and an
Agent's `budget=`, `memory=`, `timeout=` and `description=`. One run is one turn of the harness.
"""

from tailrace.harness.task import CodingOutcome, CodingTask

__all__ = ["CodingOutcome", "CodingTask"]
