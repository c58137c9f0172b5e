"""A LangGraph agent, hosted as a Tailrace agent."""

from collections.abc import Callable
from typing import Any

from tailrace.context import ToolContext
from tailrace.errors import RunError
from tailrace.models.extras import needs_extra
from tailrace.portable.hosted import host
from tailrace.program import Program
from tailrace.proxy import ModelAccess

with needs_extra("langchain", __name__):
    from langchain_core.runnables import Runnable


def host_langgraph(
    name: str, build: Callable[[ModelAccess], Runnable[Any, Any]], **options: Any
) -> Program[Any, Any]:
    """`build` makes the graph, with chat models that use the access. The options are `host`'s.

    Text goes in as a user's message and comes out as the last message. A typed input is the
    graph's first state, and a typed output is read from its last.
    """

    async def loop(ctx: ToolContext[Any], access: ModelAccess, given: Any) -> Any:
        first = {"messages": [("user", given)]} if isinstance(given, str) else given
        state = await build(access).ainvoke(first, {"configurable": {"tailrace": ctx}})
        if state.get("__interrupt__"):  # What it has so far is no answer.
            raise RunError("The graph asked for a person, which a hosted graph cannot do.")
        if program.output.is_text:
            return str(state["messages"][-1].text)
        return program.output.accept(state.get("structured_response", state))

    program = host(name, loop, **options)
    return program
