import pytest

from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace_cli.commands.trace import Trace
from tailrace_cli.serve import _pool_for
from tailrace_schemas.facts import ToolFinished


@pytest.mark.parametrize(("outcome", "words"), [("ok", "done by"), ("unknown", "begun by")])
def test_an_earlier_call_is_called_done_only_if_it_was(outcome, words):
    fact = ToolFinished(0, "pay", outcome, "", True, by="earlier_call")
    assert f"{outcome} · {words} an earlier call" in str(Trace()._tool(None, fact).lines[0])


def test_register_takes_a_tenant(deployment):
    deployment.write('app = "tests.client.agents"\n[tenants.acme]\n')
    assert "No NATS server" in deployment.cli("register", "--tenant", "acme", check=False).stderr
    assert "tenants are: acme" in deployment.cli("register", "--tenant", "x", check=False).stderr


def test_a_tenant_picks_its_only_pool():
    pools = {name: {"app": name, "tenants": [name]} for name in "ab"}
    settings = Settings(pools=pools, tenants={"a": {}, "b": {}})
    assert _pool_for(settings, "b", None) == "b"
    with pytest.raises(ConfigError, match="Add b to the tenants of a pool: a"):
        _pool_for(settings, "b", "a")
