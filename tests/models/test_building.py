import subprocess
import sys

import pytest

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models import build_model
from tailrace.models.endpoint import Vendor, find_endpoint
from tests.models.asking import ask, request
from tests.support.fake_openai import FakeOpenAI

FREE = {"input": "0", "output": "0"}


def build(**fields):
    return build_model("smart", ModelConfig(**{"api": "openai-chat", "model": "gpt-4o"} | fields))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, r"models\.smart\.api_key_env: OPENAI_API_KEY is not set"),
        ({"api": "anthropic"}, r"models\.smart\.api_key_env: ANTHROPIC_API_KEY is not set"),
        ({"api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"api_key_env": "sk-secret"}, "not its value"),
        ({"base_url": "localhost:8000"}, r"models\.smart\.base_url"),
        ({"base_url": "http://me:secret@localhost/v1"}, "no credentials"),
        ({"base_url": "http://localhost/v1", "model": "mine"}, r"models\.smart\.price.*add price"),
        ({"base_url": "http://localhost/v1", "model": "whisper-1"}, "no price is known"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(fields, words):
    with pytest.raises(ConfigError, match=words) as raised:
        build(**fields)
    assert "secret" not in raised.value.message


def test_a_key_cannot_add_a_header(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a\nX-Other: b")
    with pytest.raises(ConfigError, match="characters"):
        build()


@pytest.mark.parametrize(
    ("api", "name"), [("openai-chat", "gpt-4o"), ("anthropic", "claude-sonnet-4-6")]
)
def test_a_known_model_needs_only_its_key(monkeypatch, api, name):
    monkeypatch.setenv("MY_KEY", "sk-test")
    model = build(api=api, model=name, api_key_env="MY_KEY", timeout=7)
    assert (model.name, model.timeout) == (name, 7)
    assert model.prepare(request()).bound > 0


def test_a_model_is_free_only_when_it_is_said_to_be():
    assert build(base_url="http://localhost/v1", price=FREE).prepare(request()).bound == 0


async def test_ambient_credentials_stay_away_from_a_custom_address(provider, connect, monkeypatch):
    for vendor in ("OPENAI", "ANTHROPIC"):
        for name in ("API_KEY", "AUTH_TOKEN", "ORG_ID", "ADMIN_KEY"):
            monkeypatch.setenv(f"{vendor}_{name}", "ambient")
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "Authorization: ambient\nX-Key: ambient")
    await ask(await connect(fake := provider(["Hi"])))
    assert "authorization" not in fake.requests[0].headers
    assert "ambient" not in str(fake.requests[0].headers)


async def test_an_ambient_key_is_sent_when_it_is_named(provider, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test\n")
    model = await connect(provider(["Hi"], api_key="sk-test"), api_key_env="OPENAI_API_KEY")
    assert (await ask(model)).reply.text == "Hi"


async def test_the_proxy_is_read_once(connect, monkeypatch):
    async with FakeOpenAI(["By proxy."]) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.port}")
        model = await connect(FakeOpenAI(["Direct."]))
        monkeypatch.delenv("HTTP_PROXY")
        assert (await ask(model)).reply.text == "By proxy."


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("api.example.com", "", True),
        ("api.example.com", "other.com, example.com", False),
        ("api.example.com", "*.example.com", False),
        ("api.example.com", "other.com,*", False),
        ("api.example.com", "api.example.com:443", False),
        ("notexample.com", "example.com", True),
        ("10.1.2.3", "10.0.0.0/8", False),
        ("11.1.2.3", "10.0.0.0/8", True),
    ],
)
def test_no_proxy(monkeypatch, host, no_proxy, proxied):
    monkeypatch.setenv("ALL_PROXY", "proxy.example.com:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    vendor = Vendor("any", "KEY", "URL", lambda _, base_url: (base_url, {}))
    config = ModelConfig(api="openai-chat", model="m", base_url=f"https://{host}")
    assert (find_endpoint("smart", config, vendor, "path").proxy is not None) == proxied


def test_a_socks_proxy_is_refused_rather_than_passed_by(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.example.com:1080")
    with pytest.raises(ConfigError, match="NO_PROXY"):
        build(base_url="https://api.example.com/v1")


def test_the_scripted_model_loads_no_provider():
    code = "import sys, tailrace.models.scripted; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "anthropic", "genai_prices", "openai"} & {*loaded}
