"""The adapters bypass the SDKs' request path, so their requests are held equal to the SDKs'.

Each SDK also reads the fake's answer, which holds the fakes to the SDKs.
"""

import asyncio
import base64
import json

import anthropic
import openai
import pytest
from google import genai
from google.genai import types
from google.oauth2.credentials import Credentials

from tailrace_schemas.conversation import Media, Reply, ToolCall, ToolResult, UserMessage
from tests.models.asking import APIS, HELLO, LOOKUP, request
from tests.models.samples import SIGHTED, pdf, picture
from tests.support import fake_clouds as clouds
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_gemini import FakeGemini, camel
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_responses import FakeResponses

PNG, PDF = picture(), pdf()
PNG64, PDF64 = (base64.b64encode(each).decode() for each in (PNG, PDF))
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG64}", f"data:application/pdf;base64,{PDF64}"
HISTORY = (
    HELLO,
    Reply("tool_calls", "Looking.", (ToolCall("c1", "lookup", '{"key":"é"}'),)),
    ToolResult("c1", "lookup", "Gone.", is_error=True),
    UserMessage("And?", (Media("image/png", PNG), Media("application/pdf", PDF, "a.pdf"))),
)
SCHEMA = {
    "type": "object",
    "properties": {"valid": {"type": "boolean"}},
    "required": ["valid"],
    "additionalProperties": False,
}
ANSWER = '{"valid": true}'
TOOL = {"name": "lookup", "description": "Find an item."}
CACHED = {"cache_control": {"type": "ephemeral"}}

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def ask_first(connect, stream, monkeypatch):
    async def ask_first(kind, tools=(LOOKUP,), **changes):
        monkeypatch.setenv("MY_KEY", "sk-test")
        if kind in APIS:
            changes.setdefault("api_key_env", "MY_KEY")
        model = await connect(fake := kind(lambda _: ANSWER), capabilities=SIGHTED, **changes)
        prepared = model.prepare(request(*HISTORY, tools=tools, output_schema=SCHEMA))
        await prepared.send((lambda _: None) if stream else None)
        return fake

    return ask_first


def essentials(received):
    of_the_client = (
        *("x-stainless", "x-goog-api-client", "x-amz-date", "user-agent"),
        *("accept-encoding", "connection", "content-length"),
    )
    headers = {k: v for k, v in received.headers.items() if not k.startswith(of_the_client)}
    # The fake has checked a signature, which covers the time and each client's own headers.
    headers["authorization"] = headers.get("authorization", "").partition(", SignedHeaders")[0]
    return received.path, headers, received.body


def anthropic_client(fake):
    url = fake.base_url
    match fake:
        case clouds.FakeBedrock():
            key, secret, token = clouds.AWS.values()
            return anthropic.AsyncAnthropicBedrock(
                secret, key, "eu-west-1", aws_session_token=token, base_url=url
            )
        case clouds.FakeVertexAnthropic():
            return anthropic.AsyncAnthropicVertex(
                region="us-east5",
                project_id="p1",
                access_token=fake.tokens[0],
                base_url=f"{url}/v1",
            )
        case clouds.FakeFoundry():
            return anthropic.AsyncAnthropicFoundry(base_url=f"{url}/anthropic")
    return anthropic.AsyncAnthropic(api_key="sk-test", base_url=url)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (FakeAnthropic, "claude-opus-5"),
        (clouds.FakeBedrock, "eu.anthropic.claude-opus-5-v1:0"),
        (clouds.FakeVertexAnthropic, "claude-opus-5@20260101"),
        (clouds.FakeFoundry, "claude-opus-5"),
    ],
)
async def test_anthropic(ask_first, stream, kind, name):
    fake = await ask_first(kind, model=name, reasoning="high")
    hosted = kind in (clouds.FakeBedrock, clouds.FakeVertexAnthropic)
    use = {"type": "tool_use", "id": "c1", "name": "lookup", "input": {"key": "é"}}
    source = {"type": "base64", "media_type": "application/pdf", "data": PDF64}
    last = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "Gone.", "is_error": True},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG64}},
        {"type": "document", "source": source, "title": "a.pdf"},
        {"type": "text", "text": "And?", **(CACHED if hosted else {})},
    ]
    described = {"type": "json_schema", "schema": anthropic.transform_schema(SCHEMA)}
    arguments = {
        "model": name,
        "max_tokens": 1024,
        "system": [{"type": "text", "text": "Be brief.", **CACHED}],
        "tools": [TOOL | {"input_schema": LOOKUP.parameters}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high", "format": described},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, use]},
            {"role": "user", "content": last},
        ],
        **({} if hosted else CACHED),
    }
    async with anthropic_client(fake) as sdk:
        if stream:
            async with sdk.messages.stream(**arguments) as events:
                message = await events.get_final_message()
        else:
            message = await sdk.messages.create(**arguments)
    assert message.content[0].text == ANSWER
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs


def openai_client(fake, api_version):
    if api_version:
        return openai.AsyncAzureOpenAI(azure_endpoint=fake.base_url, api_version=api_version)
    if isinstance(fake, clouds.OnAzure):
        return openai.AsyncOpenAI(api_key=clouds.AZURE_KEY, base_url=f"{fake.base_url}/openai/v1/")
    return openai.AsyncOpenAI(api_key="sk-test", base_url=fake.base_url)


@pytest.mark.parametrize(
    ("kind", "api_version"),
    [(FakeOpenAI, None), (clouds.FakeAzureChat, None), (clouds.FakeAzureChat, "2025-04-01")],
)
async def test_openai_chat(ask_first, stream, kind, api_version):
    fake = await ask_first(kind, api_version=api_version)
    asked = {"name": "lookup", "arguments": '{"key":"é"}'}
    described = {"name": "output", "schema": SCHEMA, "strict": True}
    arguments = {"max_tokens": 1024}
    if kind is not FakeOpenAI:
        arguments = {
            "max_completion_tokens": 1024,
            "prompt_cache_key": fake.requests[0].body["prompt_cache_key"],
            "response_format": {"type": "json_schema", "json_schema": described},
        }
    if stream:
        arguments |= {"stream": True, "stream_options": {"include_usage": True}}
    last = [
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF_URL}},
        {"type": "text", "text": "And?"},
    ]
    async with openai_client(fake, api_version) as sdk:
        answer = await sdk.chat.completions.create(
            model="fake",
            tools=[{"type": "function", "function": TOOL | {"parameters": LOOKUP.parameters}}],
            messages=[
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Hello"},
                {
                    "role": "assistant",
                    "content": "Looking.",
                    "tool_calls": [{"id": "c1", "type": "function", "function": asked}],
                },
                {"role": "tool", "tool_call_id": "c1", "content": "Gone."},
                {"role": "user", "content": last},
            ],
            **arguments,
        )
        if stream:
            said = [choice.delta async for chunk in answer for choice in chunk.choices]
        else:
            said = [answer.choices[0].message]
    assert "".join(each.content or "" for each in said) == ANSWER
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs


async def test_openais_own_variables_apply(connect, monkeypatch, stream):
    async with FakeOpenAI(["Hi"]) as fake:
        monkeypatch.setenv("OPENAI_BASE_URL", fake.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
        monkeypatch.setenv("OPENAI_PROJECT_ID", "proj_1")
        model = await connect(FakeOpenAI([]), base_url=None)
        await model.prepare(request()).send((lambda _: None) if stream else None)
        async with openai.AsyncOpenAI() as sdk:
            await sdk.chat.completions.create(**fake.requests[0].body)
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs


@pytest.mark.parametrize(
    ("kind", "api_version"),
    [
        (FakeResponses, None),
        (clouds.FakeAzureResponses, None),
        (clouds.FakeAzureResponses, "2025-04-01"),
    ],
)
async def test_openai_responses(ask_first, stream, kind, api_version):
    fake = await ask_first(kind, api_version=api_version, reasoning="low")
    described = {"type": "json_schema", "name": "output", "schema": SCHEMA, "strict": True}
    last = [
        {"type": "input_image", "image_url": PNG_URL, "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL, "detail": "low"},
        {"type": "input_text", "text": "And?"},
    ]
    async with openai_client(fake, api_version) as sdk:
        answer = await sdk.responses.create(
            model="fake",
            instructions="Be brief.",
            max_output_tokens=1024,
            store=False,
            reasoning={"effort": "low"},
            prompt_cache_key=fake.requests[0].body["prompt_cache_key"],
            tools=[TOOL | {"type": "function", "parameters": LOOKUP.parameters, "strict": False}],
            text={"format": described},
            input=[
                {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
                {"role": "assistant", "content": "Looking."},
                {
                    "type": "function_call",
                    "call_id": "c1",
                    "name": "lookup",
                    "arguments": '{"key":"é"}',
                },
                {"type": "function_call_output", "call_id": "c1", "output": "Gone."},
                {"role": "user", "content": last},
            ],
            stream=stream or openai.omit,
        )
        if stream:
            answer = [event async for event in answer][-1].response
    assert answer.output_text == ANSWER
    ours, theirs = map(essentials, fake.requests)
    assert ours == theirs


@pytest.mark.parametrize("kind", [FakeGemini, clouds.FakeVertexGemini])
async def test_gemini(ask_first, stream, kind):
    fake = await ask_first(kind, reasoning="low")
    access = {"api_key": "sk-test"}
    if kind is not FakeGemini:
        token = Credentials(fake.tokens[0])
        access = {"vertexai": True, "project": "p1", "location": "us-east5", "credentials": token}
    asked = types.Part.from_function_call(name="lookup", args={"key": "é"})
    asked.thought_signature = base64.urlsafe_b64decode("skip_thought_signature_validator")
    contents = [
        types.UserContent("Hello"),
        types.ModelContent(["Looking.", asked]),
        types.UserContent(
            types.Part.from_function_response(name="lookup", response={"error": "Gone."})
        ),
        types.UserContent(
            [
                types.Part.from_bytes(data=PNG, mime_type="image/png"),
                types.Part.from_bytes(data=PDF, mime_type="application/pdf"),
                "And?",
            ]
        ),
    ]
    config = types.GenerateContentConfig(
        system_instruction=types.Content(parts=[types.Part(text="Be brief.")]),
        max_output_tokens=1024,
        thinking_config={"thinking_level": "LOW"},
        tools=[{"function_declarations": [TOOL | {"parameters_json_schema": LOOKUP.parameters}]}],
        response_mime_type="application/json",
        response_json_schema=SCHEMA,
    )

    def ask_sdk():
        with genai.Client(http_options={"base_url": fake.base_url}, **access) as sdk:
            arguments = {"model": "fake", "contents": contents, "config": config}
            if stream:
                return "".join(
                    each.text for each in sdk.models.generate_content_stream(**arguments)
                )
            return sdk.models.generate_content(**arguments).text

    assert await asyncio.to_thread(ask_sdk) == ANSWER
    # The API reads both alphabets of base64, and the SDK writes the other.
    alphabet = str.maketrans("-_", "+/")
    ours, theirs = (
        (
            path,
            headers | {"accept": ""},
            json.dumps(camel(body), sort_keys=True).translate(alphabet),
        )
        for path, headers, body in map(essentials, fake.requests)
    )
    assert ours == theirs
