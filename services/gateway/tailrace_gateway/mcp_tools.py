"""How agents and their runs look to an MCP client."""

from typing import Any

import msgspec
from mcp import types

from tailrace.mcp.serving import error_result
from tailrace.portable.schemas import holding
from tailrace_schemas.catalogue import AgentSpec

# No agent's name begins with an underscore.
GET_RUN = "_get_run"
CANCEL_RUN = "_cancel_run"

_TEXT = {"type": "string"}
_SHOWN = "run_id", "status", "reason", "output", "error", "effects", "cost_usd"
_ONE_RUN = {
    "type": "object",
    "properties": {"run_id": _TEXT},
    "required": ["run_id"],
    "additionalProperties": False,
}

RUN_TOOLS = [
    types.Tool(
        name=GET_RUN,
        description="Wait for a run that an agent's tool left unfinished, and get its result.",
        input_schema=_ONE_RUN,
        annotations=types.ToolAnnotations(read_only_hint=True),
    ),
    types.Tool(
        name=CANCEL_RUN,
        description="End an unfinished run. What it has already done is not undone.",
        input_schema=_ONE_RUN,
        annotations=types.ToolAnnotations(idempotent_hint=True),
    ),
]


def tool_of(agent: AgentSpec) -> types.Tool:
    session = _TEXT | {"description": "Calls with the same session are one conversation."}
    takes, gives = (_TEXT if s is None else s for s in (agent.input_schema, agent.output_schema))
    arguments = holding("input", takes, session=session)
    result = holding("output", gives, run_id=_TEXT, status=_TEXT)
    about = f"Give the agent {agent.name} a task, and get its answer."
    return types.Tool(
        name=agent.name,
        description=f"{about} {agent.description}".rstrip(),
        input_schema=arguments | {"required": ["input"], "additionalProperties": False},
        output_schema=result | {"required": ["run_id", "status"]},
    )


def result_of(view: dict[str, Any], *, asked: bool = False) -> types.CallToolResult:
    """From a run's result or status. A cancellation that was `asked` for is not an error."""
    shown = {field: view[field] for field in _SHOWN if view.get(field) is not None}
    run, status = view["run_id"], view["status"]
    if asked:
        text = f"Run {run} has ended as {status}."
    elif error := view.get("error"):
        failure = error_result(error["code"], error["message"])
        failure.structured_content = shown
        if effects := view.get("effects"):  # A model may be shown only the text.
            done = f"Its writes before it ended: {msgspec.json.encode(effects).decode()}"
            failure.content.append(types.TextContent(text=done))
        return failure
    elif "output" in view:
        output = shown["output"] = view["output"]
        text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
    else:
        why = f" {view['reason']}" if view.get("reason") else ""
        text = f"Run {run} is {status}.{why} Do not start it again: call {GET_RUN} for its result."
    return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=shown)
