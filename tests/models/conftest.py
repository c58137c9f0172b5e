import os
import socket
from contextlib import AsyncExitStack

import pytest

from tailrace.config import ModelConfig
from tailrace.models import build_model
from tests.models.asking import APIS, CLOUDS

_AMBIENT = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "CLOUD_ML_", "AWS_", "AZURE_")


@pytest.fixture(autouse=True)
def _no_outside_provider(monkeypatch):
    """No library may find the developer's credentials, or look for any beyond this machine."""
    for name in list(os.environ):
        if name.startswith(_AMBIENT) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "absent.json")
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", None)
    resolve, outside = socket.getaddrinfo, []

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            outside.append(host)
            raise socket.gaierror(f"Tests stay on this machine, and {host} is not on it.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not outside


@pytest.fixture(params=APIS + CLOUDS, ids=lambda fake: fake.__name__.removeprefix("Fake"))
def provider(request):
    return request.param


@pytest.fixture(params=APIS, ids=lambda fake: fake.api)
def api(request):
    """Each API once, as its vendor serves it."""
    return request.param


@pytest.fixture
async def connect(monkeypatch, tmp_path):
    """Starts a fake, and gives a model that talks to it; both are closed after the test."""
    async with AsyncExitStack() as stack:

        async def connect(fake, **changes):
            await stack.enter_async_context(fake)
            for name, value in fake.environment(tmp_path).items():
                monkeypatch.setenv(name, value)
            model = build_model("smart", ModelConfig(**fake.config(**changes)))
            stack.push_async_callback(model.aclose)
            return model

        yield connect


@pytest.fixture(params=["whole", "streamed"])
def either_way(request, connect):
    """As `connect`, and in the second run every call of the model is streamed."""

    async def connect_streaming(fake, **changes):
        return _Streaming(await connect(fake, **changes))

    return connect if request.param == "whole" else connect_streaming


class _Streaming:
    """Wraps a model and its calls, and checks that the pieces add up to the reply's text."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def prepare(self, request):
        return _Streaming(self._inner.prepare(request))

    async def send(self):
        pieces = []
        completion = await self._inner.send(pieces.append)
        assert "".join(pieces) == completion.reply.text
        assert all(pieces)
        return completion
