import os
import uuid

import pytest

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
