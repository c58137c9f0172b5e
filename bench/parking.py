"""An agent that parks at its first step, on a model that costs no time. A pool's `app`."""

import time

from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, Turn, call
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import ToolResult


@tool(effect="irreversible")
async def pay() -> float:
    """Say when this began."""
    return time.time()


def _script(request: ModelRequest) -> Turn:
    last = request.messages[-1]
    return last.content if isinstance(last, ToolResult) else call("pay")


payer = Agent("payer", model=ScriptedModel(_script), tools=[pay])
