import subprocess
import sys

import pytest
from yarl import URL

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models import build_model
from tailrace.models.endpoint import proxy_for
from tailrace.ports import Capabilities
from tests.models.asking import ask, request
from tests.support.fake_gemini import FakeGemini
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
        ({"api": "gemini"}, "GEMINI_API_KEY is not set"),
        ({"cloud": "bedrock"}, r"models\.smart\.cloud.*its clouds: azure"),
        ({"region": "eu"}, r"models\.smart\.region: it applies only to bedrock"),
        ({"cloud": "azure"}, r"models\.smart\.base_url: give the resource"),
        ({"api": "anthropic", "cloud": "bedrock"}, r"models\.smart\.region.*AWS_REGION"),
        ({"api": "anthropic", "cloud": "bedrock", "region": "a/b"}, "'a/b' is no region"),
        ({"api": "gemini", "cloud": "vertex", "region": "eu"}, r"models\.smart\.project"),
        ({"api": "gemini", "cloud": "vertex", "api_key_env": "K"}, "default credentials"),
        ({"reasoning": 2000}, r"models\.smart\.reasoning.*effort"),
        ({"api": "anthropic", "model": "claude-opus-4-7", "reasoning": 2000}, "take an effort"),
        ({"api": "anthropic", "model": "claude-haiku-4-5", "reasoning": "low"}, "number of tokens"),
        ({"api": "anthropic", "reasoning": 8192}, "fewer than max_output_tokens"),
        ({"api": "gemini", "model": "gemini-2.5-pro", "reasoning": "low"}, "number of tokens"),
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
    ("api", "name"),
    [
        ("openai-chat", "gpt-4o"),
        ("anthropic", "claude-sonnet-4-6"),
        ("openai-responses", "gpt-5.6-sol"),
        ("gemini", "gemini-3.5-flash"),
    ],
)
def test_a_known_model_needs_only_its_key(monkeypatch, api, name):
    monkeypatch.setenv("MY_KEY", "sk-test")
    model = build(api=api, model=name, api_key_env="MY_KEY", timeout=7)
    assert (model.name, model.timeout) == (name, 7)
    assert model.prepare(request()).bound > 0
    assert model.capabilities.context_window >= 128_000
    assert model.capabilities.vision
    assert b"sk-test" not in model.prepare(request()).body


def test_a_model_is_free_only_when_it_is_said_to_be():
    assert build(base_url="http://localhost/v1", price=FREE).prepare(request()).bound == 0


async def test_ambient_credentials_stay_away_from_a_custom_address(api, connect, monkeypatch):
    for vendor in ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE"):
        for name in ("API_KEY", "AUTH_TOKEN", "ORG_ID", "ADMIN_KEY"):
            monkeypatch.setenv(f"{vendor}_{name}", "ambient")
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "Authorization: ambient\nX-Key: ambient")
    await ask(await connect(fake := api(["Hi"])))
    assert "authorization" not in fake.requests[0].headers
    assert "ambient" not in str(fake.requests[0].headers)


async def test_an_ambient_key_is_sent_when_it_is_named(api, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test\n")
    model = await connect(api(["Hi"], api_key="sk-test"), api_key_env="OPENAI_API_KEY")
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
    assert (proxy_for(URL(f"https://{host}")) is not None) == proxied


def test_a_socks_proxy_is_refused_rather_than_passed_by(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.example.com:1080")
    with pytest.raises(ConfigError, match="NO_PROXY"):
        build(base_url="https://api.example.com/v1")


def test_the_scripted_model_loads_no_provider():
    code = "import sys, tailrace.models.scripted; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "anthropic", "genai_prices", "openai"} & {*loaded}


def test_an_adapter_loads_no_library_that_it_does_not_use():
    code = (
        "import sys; from tailrace.config import ModelConfig; from tailrace.models import *;"
        f"config = ModelConfig(api='gemini', model='m', base_url='http://localhost', price={FREE});"
        "build_model('smart', config); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"azure", "botocore", "genai_prices", "google.auth", "PIL", "pypdf"} & {*loaded}


@pytest.mark.parametrize("how", ["api_version", "base_url"])
async def test_geminis_version_can_be_chosen(connect, how):
    async with FakeGemini(["Hi"]) as fake:
        changes = {
            "base_url": fake.base_url,
            how: "v1beta" if how == "api_version" else f"{fake.base_url}/v1beta/",
        }
        await ask(await connect(FakeGemini([]), **changes))
    assert fake.requests[0].path == "/v1beta/models/fake:generateContent"


def test_capabilities_are_declared_or_else_known():
    local = {"base_url": "http://localhost/v1", "price": FREE, "max_output_tokens": 99}
    assert build(model="mine", **local).capabilities == Capabilities(max_output_tokens=99)
    assert build(**local).capabilities == Capabilities(True, True, True, True, 128_000, 99)
    declared = {"structured_output": False, "vision": False, "context_window": 5}
    model = build(capabilities=declared, **local)
    assert model.capabilities == Capabilities(True, False, False, True, 5, 99)
    schema = {"type": "object", "properties": {}}
    assert b"response_format" not in model.prepare(request(output_schema=schema)).body


def test_aliases_that_share_an_endpoint_have_one_provider():
    def provider(url, **fields):
        return build(base_url=url, price=FREE, **fields).provider

    assert provider("http://a:1/v1") == provider("http://a:1/v1", api="openai-responses", model="m")
    assert provider("http://a:1/v1") != provider("http://a:2/v1")
