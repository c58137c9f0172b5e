import json

import pytest

from tailrace import ConfigError
from tailrace.client.address import Address, locate

DEV = "http://127.0.0.1:1234"
ELSEWHERE = "https://tailrace.example"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "tailrace.toml").touch()
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")


@pytest.fixture
def dev(tmp_path):
    def write(*tenants):
        tokens = {name: {"token": f"{name}-token", "nats_url": ""} for name in tenants}
        (tmp_path / ".tailrace").mkdir()
        connection = {"gateway": DEV, "tenants": tokens}
        (tmp_path / ".tailrace/connection.json").write_text(json.dumps(connection))

    return write


def test_with_nothing_to_go_on_it_says_what_to_do():
    with pytest.raises(ConfigError, match=r"tailrace dev.*TAILRACE_URL and TAILRACE_TOKEN"):
        locate(None, None, None)


def test_the_only_dev_tenant_needs_no_naming(dev):
    dev("acme")
    assert locate(None, None, None) == Address(DEV, "acme-token", "acme")


def test_one_of_several_must_be_named(dev):
    dev("acme", "globex")
    assert locate(None, None, "globex").token == "globex-token"
    for tenant in (None, "initech"):
        with pytest.raises(ConfigError, match="acme, globex"):
            locate(None, None, tenant)


def test_arguments_beat_the_environment_which_beats_dev(dev, monkeypatch):
    dev("acme")
    monkeypatch.setenv("TAILRACE_URL", f"{ELSEWHERE}/")
    monkeypatch.setenv("TAILRACE_TOKEN", "from-env\n")
    assert locate(None, None, None) == Address(ELSEWHERE, "from-env", None)
    assert locate(f"{DEV}/agents", "given", None) == Address(f"{DEV}/agents", "given", None)


def test_a_dev_token_goes_to_no_other_gateway(dev):
    dev("acme")
    assert locate(DEV, None, None).token == "acme-token"
    with pytest.raises(ConfigError, match="Set TAILRACE_TOKEN"):
        locate(ELSEWHERE, None, None)


@pytest.mark.parametrize(
    ("url", "token", "tenant", "cause"),
    [
        ("localhost:8080", "t", None, "URL"),
        ("http://[", "t", None, "URL"),
        ("http://ada:hunter2@host", "t", None, "URL"),
        (DEV, "hunter2\r\nX: y", None, "token"),
        (DEV, "", None, "token"),
        (DEV, "t", "Acme\n", "tenant"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(url, token, tenant, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        locate(url, token, tenant)
    assert "hunter2" not in str(raised.value)
