import asyncio
import os
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from tailrace.recorder import SystemClock
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_gemini import FakeGemini
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_responses import FakeResponses


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    """Library mode reads the `tailrace.toml` of the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tenant():
    """Business keys and revealed secrets last as long as the process, so each test has its own."""
    return f"t{uuid.uuid4().hex}"


@pytest.fixture
async def virtual_time():
    """Whenever the loop would sleep, its clock and the run's jump instead. Not for threads."""
    loop = asyncio.get_running_loop()
    select, began, start = loop._selector.select, loop.time(), datetime.now(UTC)
    elapsed = 0.0

    def jump(timeout):
        nonlocal elapsed
        elapsed += timeout or 0
        return select(None if timeout is None else 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop._selector, "select", jump)
        patch.setattr(loop, "time", lambda: began + elapsed)
        patch.setattr(SystemClock, "now", lambda _: start + timedelta(seconds=elapsed))
        yield


@pytest.fixture(
    params=[FakeAnthropic, FakeGemini, FakeOpenAI, FakeResponses], ids=lambda each: each.api
)
def provider(request, monkeypatch):
    """Each strict fake in turn, with no key or proxy from the environment in its way."""
    for name in list(os.environ):
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return request.param
