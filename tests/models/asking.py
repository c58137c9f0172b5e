import pytest

from tailrace.config import ModelConfig
from tailrace.models.anthropic import Messages
from tailrace.models.gemini import Gemini
from tailrace.models.openai_chat import Chat
from tailrace.models.openai_responses import Responses
from tailrace.ports import CallFailed, ModelRequest
from tailrace_schemas.conversation import ToolResult, ToolSpec, UserMessage
from tests.support import fake_clouds
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_gemini import FakeGemini
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_responses import FakeResponses

APIS = [FakeAnthropic, FakeOpenAI, FakeResponses, FakeGemini]
CLOUDS = [
    fake_clouds.FakeBedrock,
    fake_clouds.FakeVertexAnthropic,
    fake_clouds.FakeFoundry,
    fake_clouds.FakeAzureChat,
    fake_clouds.FakeAzureResponses,
    fake_clouds.FakeVertexGemini,
]
DIALECTS = {
    "anthropic": Messages,
    "openai-chat": Chat,
    "openai-responses": Responses,
    "gemini": Gemini,
}
LOOKUP = ToolSpec(
    "lookup", "Find an item.", {"type": "object", "properties": {"key": {"type": "string"}}}
)
HELLO = UserMessage("Hello")


def dialect_of(api, *host, **fields):
    return DIALECTS[api](ModelConfig(**{"api": api, "model": "m"} | fields), *host)


def request(*messages, tenant="acme", instructions="Be brief.", **options):
    return ModelRequest(tenant, instructions, list(messages or [HELLO]), **options)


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
