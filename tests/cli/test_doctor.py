"""`tailrace doctor`."""

import asyncio
import json

import pytest

from tests.gateway.kit import echo
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.stack import stack  # noqa: F401

AILING = """
app = "agents"
[models.keyless]
api = "anthropic"
model = "claude-haiku-5-5"
api_key_env = "NO_SUCH_KEY"
[models.priceless]
api = "anthropic"
model = "claude-of-our-own"
[models.smart]
api = "anthropic"
model = "claude-haiku-5-5"
[tenants.acme.secrets]
crm = { env = "NO_SUCH_SECRET" }
"""
AGENTS = """
from tailrace import Agent
from tailrace.models.scripted import ScriptedModel

print("Imported.")
echo = Agent("echo", model=ScriptedModel(["Hi."]), instructions="Edited since.")
"""


def examine(deployment, **env):
    done = deployment.cli("doctor", "--json", check=False, env=env)
    checks = {
        e["check"]: f"{e['verdict']}: {e['detail']}" for e in json.loads(done.stdout)["checks"]
    }
    failed = {name for name, said in checks.items() if said.startswith("failed")}
    assert done.returncode == bool(failed) and "hunter2" not in done.stdout + done.stderr
    return checks, failed


def test_it_names_every_fault_of_a_project_at_once(deployment):
    deployment.write(AILING, agents=AGENTS + 'lost = Agent("lost", model="absent")')

    checks, failed = examine(deployment, ANTHROPIC_API_KEY="sk-hunter2", TAILRACE_NATS_SERVER="no")

    assert failed == {
        *("model keyless", "model priceless", "agent lost", "secret crm of acme", "nats-server")
    }
    assert "NO_SUCH_KEY is not set" in checks["model keyless"]
    assert "no price is known" in checks["model priceless"]
    assert "tailrace dev" in checks["deployment"]


@pytest.mark.parametrize(
    ("config", "said"), [("app = ", "not valid TOML"), ('app = "agents"', "ZeroDivisionError")]
)
def test_a_broken_file_is_a_finding(deployment, config, said):
    done = deployment.write(config, agents="1 / 0").cli("doctor", check=False)
    assert (done.returncode, done.stderr) == (1, "") and said in done.stdout


@pytest.mark.parametrize(
    ("config", "check", "said"),
    [("[tenants.acme]", "agents", 'app = "agents"'), ('app = "agents"', "tenants", "[tenants.")],
)
def test_it_warns_of_what_dev_would_refuse(deployment, config, check, said):
    checks, _ = examine(deployment.write(config, agents=AGENTS))
    assert checks[check].startswith("warning") and said in checks[check]


def test_a_scripts_missing_import_is_not_blamed_on_its_name(deployment):
    config = '[models.smart]\napi = "scripted"\nmodel = "agents:pretend"'
    checks, _ = examine(deployment.write(config, agents="import not_installed"))
    assert "'not_installed'. The name is right" in checks["model smart"]


async def test_it_finds_what_is_down_in_a_deployment(stack, deployment):  # noqa: F811
    await stack.up(echo(), without=["runner", "ledger"])
    await stack.start("memory")
    await stack.ok("POST", "/v1/switches", {"agent": "echo"}, who="operator")
    deployment.write('app = "agents"', agents=AGENTS)
    env = {
        "TAILRACE_URL": stack.url,
        "TAILRACE_TOKEN": TOKENS["acme"],
        "TAILRACE_OPERATOR_TOKEN": OPERATOR_TOKEN,
        "TAILRACE_NATS_URL": stack.settings.nats_url.get_secret_value(),
        "TAILRACE_POSTGRES_URL": stack.settings.postgres_url.get_secret_value(),
    }

    checks, failed = await asyncio.to_thread(examine, deployment, **env)
    assert failed == {"ledger", "runners of default"}, checks
    assert "On for echo" in checks["stop switch"] and "the code here" in checks["registration"]

    await stack.start("ledger")
    await stack.start("runner")
    checks, failed = await asyncio.to_thread(examine, deployment, **env)
    assert not failed and checks["runners of default"].startswith("ok"), checks

    wrong = {
        "TAILRACE_TOKEN": "hunter2",
        "TAILRACE_NATS_URL": env["TAILRACE_NATS_URL"].replace("@", "hunter2@"),
        "TAILRACE_POSTGRES_URL": env["TAILRACE_POSTGRES_URL"].replace("@", "hunter2@"),
    }
    checks, failed = await asyncio.to_thread(examine, deployment, **env | wrong)
    assert failed == {"gateway", "NATS", "Postgres"}, checks
