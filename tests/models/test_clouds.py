"""Credentials, which come from each cloud's own library."""

import asyncio
import sys
import threading
import time

import pytest
from azure.core.credentials import AccessToken

from tailrace.errors import ConfigError
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import ask, failure_of
from tests.support.fake_clouds import (
    AWS,
    FakeAzureChat,
    FakeAzureResponses,
    FakeBedrock,
    FakeFoundry,
    FakeVertexAnthropic,
    FakeVertexGemini,
)


@pytest.mark.parametrize(
    "name",
    [
        "eu.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "global.anthropic.claude-opus-5",
        "arn:aws:bedrock:eu-west-1:1:application-inference-profile/abc",
    ],
)
async def test_bedrock_signs_any_models_address(either_way, name):
    assert (await ask(await either_way(FakeBedrock(["Hi"]), model=name))).reply.text == "Hi"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (FakeBedrock, "eu.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        (FakeVertexAnthropic, "claude-sonnet-4-5@20250929"),
        (FakeVertexGemini, "gemini-3.5-flash"),
        (FakeFoundry, "claude-sonnet-4-6"),
        (FakeAzureResponses, "gpt-5"),
    ],
)
async def test_a_clouds_known_models_need_no_price(connect, kind, name):
    model = await connect(kind(["Hi"]), model=name, price=None)
    assert (await ask(model)).cost > 0
    assert model.capabilities.context_window >= 200_000


async def test_bedrock_takes_an_api_key(connect, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    model = await connect(FakeBedrock(["Hi"], api_key="bedrock-key"))
    assert (await ask(model)).reply.text == "Hi"


async def test_a_session_token_that_the_server_echoes_is_hidden(connect, monkeypatch):
    model = await connect(FakeBedrock([]))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    failure = await failure_of(model)
    assert "x-amz-security-token:[secret]" in failure.message
    assert AWS["AWS_SESSION_TOKEN"] not in failure.message


@pytest.mark.parametrize("kind", [FakeBedrock, FakeVertexGemini])
async def test_no_credentials_is_no_request(connect, kind):
    fake = kind([])
    fake.environment = lambda _: {}
    failure = await failure_of(await connect(fake))
    assert (failure.code, failure.maybe_billed) == (ErrorCode.MODEL_REJECTED, False)
    assert "has no credentials" in failure.message
    assert not fake.requests


@pytest.mark.parametrize(("seconds", "tokens"), [(3600, 1), (1, 3)])
async def test_googles_token_is_shared_until_it_expires(connect, seconds, tokens):
    fake = FakeVertexGemini(["Hi"])
    fake.token_seconds = seconds
    model = await connect(fake)
    await asyncio.gather(*(ask(model) for _ in range(3)))
    assert len(fake.tokens) == tokens


async def test_a_token_service_that_is_down_is_an_outage(connect, monkeypatch, tmp_path):
    model = await connect(FakeVertexGemini([]))
    async with FakeVertexGemini([]) as gone:
        monkeypatch.setenv(*gone.environment(tmp_path).popitem())
    failure = await failure_of(model)
    assert (failure.code, failure.outage) == (ErrorCode.MODEL_UNAVAILABLE, True)
    assert not failure.maybe_billed


@pytest.mark.parametrize(
    ("kind", "scope"),
    [
        (FakeFoundry, "https://ai.azure.com/.default"),
        (FakeAzureChat, "https://cognitiveservices.azure.com/.default"),
    ],
)
async def test_with_no_key_azure_asks_entra_once_and_off_the_loop(
    connect, monkeypatch, kind, scope
):
    asked = []

    class Entra:
        def get_token(self, *scopes, **_):
            asked.append((scopes, threading.current_thread() is threading.main_thread()))
            return AccessToken("entra-token", int(time.time()) + 3600)

    monkeypatch.setattr("azure.identity.DefaultAzureCredential", Entra)
    model = await connect(kind(["Hi"], api_key="entra-token"))
    await asyncio.gather(ask(model), ask(model))
    assert asked == [((scope,), False)]


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [
        (FakeBedrock, "botocore.auth", "bedrock"),
        (FakeVertexAnthropic, "google.auth", "vertex"),
        (FakeFoundry, "azure.identity", "azure"),
    ],
)
async def test_a_missing_library_names_its_extra(connect, monkeypatch, kind, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"models\.smart.*tailrace\[{extra}\]"):
        await connect(kind([], api_key="unset"))
