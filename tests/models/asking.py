import pytest

from tailrace.ports import CallFailed, ModelRequest
from tailrace_schemas.conversation import ToolResult, ToolSpec, UserMessage

LOOKUP = ToolSpec(
    "lookup", "Find an item.", {"type": "object", "properties": {"key": {"type": "string"}}}
)
HELLO = UserMessage("Hello")


def request(*messages, **options):
    return ModelRequest("acme", "Be brief.", messages or [HELLO], **options)


async def ask(model, *messages, **options):
    return await model.prepare(request(*messages, **options)).send()


async def failure_of(model, *messages, **options):
    with pytest.raises(CallFailed) as raised:
        await ask(model, *messages, **options)
    return raised.value


async def converse(model, tools=(LOOKUP,), **options):
    """Answers every call until the model ends, as a run does, and gives the completions."""
    growing = request(tools=tools, **options)
    completions = []
    while True:
        completions.append(await model.prepare(growing).send())
        reply = completions[-1].reply
        if reply.stop not in ("tool_calls", "paused"):
            return completions
        results = [ToolResult(each.id, each.name, f"for {each.arguments}") for each in reply.calls]
        growing.messages.extend([reply, *results])
