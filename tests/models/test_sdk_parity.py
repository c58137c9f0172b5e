"""The adapters bypass the SDKs' request path, so their requests are held equal to the SDKs'."""

import anthropic
import openai
import pytest

from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, UserMessage
from tests.models.asking import HELLO, LOOKUP, ask
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI

HISTORY = (
    HELLO,
    Reply("tool_calls", "Looking.", (ToolCall("c1", "lookup", '{"key":"é"}'),)),
    ToolResult("c1", "lookup", "Gone.", is_error=True),
    UserMessage("And?"),
)
SCHEMA = {
    "type": "object",
    "properties": {"valid": {"type": "boolean"}},
    "required": ["valid"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def _key(_no_outside_provider, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test")


def essentials(received):
    of_the_client = ("x-stainless", "user-agent", "accept-encoding", "connection", "content-length")
    headers = {k: v for k, v in received.headers.items() if not k.startswith(of_the_client)}
    return received.path, headers, received.body


async def test_anthropic(connect):
    model = await connect(fake := FakeAnthropic(lambda _: "{}"), api_key_env="MY_KEY")
    await ask(model, *HISTORY, tools=[LOOKUP], output_schema=SCHEMA)
    use = {"type": "tool_use", "id": "c1", "name": "lookup", "input": {"key": "é"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Gone.", "is_error": True}
    tool = {"name": "lookup", "description": "Find an item.", "input_schema": LOOKUP.parameters}
    async with anthropic.AsyncAnthropic(api_key="sk-test", base_url=fake.base_url) as sdk:
        await sdk.messages.create(
            model="fake",
            max_tokens=1024,
            system="Be brief.",
            tools=[tool],
            output_config={
                "format": {"type": "json_schema", "schema": anthropic.transform_schema(SCHEMA)}
            },
            messages=[
                {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
                {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, use]},
                {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
            ],
        )
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs


@pytest.mark.parametrize("with_tools", [True, False])
async def test_openai_chat(connect, monkeypatch, with_tools):
    async with FakeOpenAI(lambda _: "{}") as fake:
        monkeypatch.setenv("OPENAI_BASE_URL", fake.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
        monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")
        model = await connect(FakeOpenAI([]), base_url=None)
        await ask(model, *HISTORY, tools=[LOOKUP] * with_tools, output_schema=SCHEMA)
        asked = {"name": "lookup", "arguments": '{"key":"é"}'}
        tool = {"name": "lookup", "description": "Find an item.", "parameters": LOOKUP.parameters}
        described = {"name": "output", "schema": SCHEMA, "strict": True}
        response_format = {"type": "json_schema", "json_schema": described}
        async with openai.AsyncOpenAI() as sdk:
            await sdk.chat.completions.create(
                model="fake",
                max_tokens=1024,
                tools=[{"type": "function", "function": tool}] if with_tools else openai.omit,
                response_format=openai.omit if with_tools else response_format,
                messages=[
                    {"role": "system", "content": "Be brief."},
                    {"role": "user", "content": "Hello"},
                    {
                        "role": "assistant",
                        "content": "Looking.",
                        "tool_calls": [{"id": "c1", "type": "function", "function": asked}],
                    },
                    {"role": "tool", "tool_call_id": "c1", "content": "Gone."},
                    {"role": "user", "content": "And?"},
                ],
            )
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs
