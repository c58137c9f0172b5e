"""The reference agent: a 1 KB prompt, and a `read` tool that returns 1 KB. A pool's `app`."""

import asyncio

from tailrace import Agent, Budget, tool

INSTRUCTIONS = "You read stock records, then sum up what they hold. " * 20
QUESTION = "Which of my orders are still open?"
_RECORD = "state=packed depot=harbour remark=signed for by the clerk; " * 16


def record(key: str) -> str:
    return f"{key}: {_RECORD}"


@tool(effect="read")
async def lookup(key: str) -> str:
    """Fetch one record."""
    return record(key)


@tool(effect="read", name="lookup")
async def lookup_after_waiting(key: str) -> str:
    """Fetch one record."""
    await asyncio.sleep(0)
    return record(key)


def _agent(name: str, its_tool: object) -> Agent:
    return Agent(
        name, instructions=INSTRUCTIONS, tools=[its_tool], max_steps=2000, budget=Budget(usd="9000")
    )


reference = _agent("reference", lookup)
# A tool that waits for anything costs one more append a step: see docs/architecture.md.
waiting_tool = _agent("waiting-tool", lookup_after_waiting)
