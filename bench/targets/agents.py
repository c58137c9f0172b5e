"""The reference agents, and two more for resuming and for the model proxy. A pool's `app`."""

import asyncio

import aiohttp

from bench.workload import INSTRUCTIONS, record, reference, waiting_tool
from tailrace import Agent, Ask, Budget, ToolContext, tool
from tailrace.models.scripted import ScriptedModel, Turn, call
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import ToolResult

__all__ = ["pausing", "proxying", "reference", "waiting_tool"]

_BUDGET = Budget(usd="9000")


@tool(effect="read", name="lookup")
async def lookup_with_leave(key: str) -> str:
    """Fetch one record."""
    await asyncio.sleep(0)
    return record(key)


@lookup_with_leave.authorize
def may_look(ctx: ToolContext, key: str) -> bool | Ask:
    return int(key.removeprefix("item-")) < ctx.context["pause_from"] or Ask("It is a long run.")


pausing = Agent(
    "pausing", instructions=INSTRUCTIONS, tools=[lookup_with_leave], max_steps=2000, budget=_BUDGET
)


@tool(effect="idempotent")
async def foreign_loop(ctx: ToolContext, question: str) -> str:
    """The reference workload's loop, as another program would run it."""
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]
    async with ctx.model_proxy("smart") as access, aiohttp.ClientSession() as http:
        url = f"{access.openai_url}/chat/completions"
        http.headers["Authorization"] = f"Bearer {access.token}"
        while True:
            async with http.post(url, json={"model": "smart", "messages": messages}) as response:
                reply = (await response.json())["choices"][0]["message"]
            if "tool_calls" not in reply:
                return reply["content"]
            answer = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]}
            messages += reply, answer | {"content": record("item")}


def _hand_over(request: ModelRequest) -> Turn:
    last = request.messages[-1]
    if isinstance(last, ToolResult):
        return last.content
    return call("foreign_loop", question=last.text)


proxying = Agent("proxying", model=ScriptedModel(_hand_over), tools=[foreign_loop], budget=_BUDGET)
