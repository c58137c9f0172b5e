"""No service keeps anything for each run that it has ever seen."""

import asyncio
import gc
import sys

import pytest

from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_gateway import lifetimes
from tailrace_schemas.conversation import ToolResult

RUNS, AT_ONCE, MOST_ROUNDS = 150, 25, 12


@tool(effect="read")
async def look(key: str) -> str:
    """Look a key up."""
    return key


def reply(request):
    return "Done." if isinstance(request.messages[-1], ToolResult) else call("look", key="a")


@pytest.mark.no_replay("The witness would keep every event.")
@pytest.mark.settings(tenants={"acme": {"budget": {"usd": "1000", "per": "month"}}})
async def test_ended_runs_leave_nothing_in_memory(stack, monkeypatch):
    monkeypatch.setattr(lifetimes, "_REMEMBERED", AT_ONCE)
    await stack.up(Agent("looker", model=ScriptedModel(reply), tools=[look]))

    async def client():
        for _ in range(RUNS // AT_ONCE):
            assert (await stack.result(await stack.submit("looker")))["output"] == "Done."

    async def blocks_after_more_runs():
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
        await stack.ok("GET", "/v1/usage")  # The ledger has caught up.
        gc.collect()
        sys._clear_type_cache()  # It keeps the names that C code has looked up.
        return sys.getallocatedblocks()

    # A leak shows in every round. Each pooled connection's statement cache fills in its own time.
    blocks = [await blocks_after_more_runs() for _ in range(2)]
    while blocks[-1] - blocks[-2] >= RUNS * 0.9:
        assert len(blocks) < MOST_ROUNDS, f"Every round left more blocks: {blocks}"
        blocks.append(await blocks_after_more_runs())
