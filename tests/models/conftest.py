import os
from contextlib import AsyncExitStack

import pytest

from tailrace.config import ModelConfig
from tailrace.models import build_model
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI


@pytest.fixture(autouse=True)
def _no_outside_provider(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=[FakeAnthropic, FakeOpenAI], ids=lambda provider: provider.api)
def provider(request):
    return request.param


@pytest.fixture
async def connect():
    """Starts a fake, and gives a model that talks to it; both are closed after the test."""
    async with AsyncExitStack() as stack:

        async def connect(fake, **changes):
            await stack.enter_async_context(fake)
            model = build_model("smart", ModelConfig(**fake.config(**changes)))
            stack.push_async_callback(model.aclose)
            return model

        yield connect
