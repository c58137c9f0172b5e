"""Coding agents as governed runs. See docs/coding-agents.md."""

from tailrace.harness.agent import CodingAgent, coding_agent
from tailrace.harness.task import CodingOutcome, CodingTask

__all__ = ["CodingAgent", "CodingOutcome", "CodingTask", "coding_agent"]
