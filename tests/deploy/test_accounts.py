"""`tailrace setup accounts --passwords`, and the rest of the configuration that NATS is given."""

import re

import nats
import pytest

from tailrace.bus import connect
from tailrace.bus.control import tenant_records
from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace_cli.dev.accounts_file import AccountsFile
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.nats_config import nats_config, users
from tailrace_cli.dev.nats_server import NatsServer, find_nats_server
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.dev.process import Process
from tailrace_schemas.tenants import TenantRecord
from tests.deploy.chart import CHART
from tests.support.waiting import eventually


@pytest.fixture
def passwords(tmp_path):
    (folder := tmp_path / "passwords").mkdir()
    for user in users([], []):
        (folder / user).write_text("first\n")
    return folder


def test_the_chart_asks_of_nats_what_setup_does():
    passwords = dict.fromkeys(users([], []), "")
    config = nats_config(version=(2, 15), listen="", store_dir="/data", passwords=passwords)
    assert config.keys() == {"listen", "max_payload", "jetstream", "accounts"}
    wanted = {"max_payload": config["max_payload"], **config["jetstream"]}
    given = re.findall(r'(\w+): "?([\w/]+)', (CHART / "files/nats.conf").read_text())
    assert dict(given) == {key: str(value) for key, value in wanted.items()}


async def test_a_tenant_waits_for_its_password_and_the_gateway_s_can_change(
    deployment, passwords, tmp_path
):
    address, file, pid = f"{LOOPBACK}:{free_port()}", tmp_path / "accounts.conf", tmp_path / "pid"
    config = f'nats_url = "nats://{address}"\n'
    command = "setup", "accounts", str(file), f"--passwords={passwords}"
    deployment.write(config).cli(*command)
    (main := tmp_path / "nats.conf").write_text(
        f'listen: {address}\njetstream: {{store_dir: "{tmp_path}"}}\ninclude ./accounts.conf\n'
    )
    nats_server = [find_nats_server(), "-c", main, "-P", pid]
    server = Process("nats", nats_server, log=tmp_path / "log")

    async def reloaded(times):
        await eventually(lambda: server.output().count("Reloaded server config") >= 2 * times)

    async def add_tenant(name, password):
        gateway = Settings(
            nats_url=f"nats://GATEWAY:{password}@{address}",
            storage={"journal_bytes": 1 << 20, "payload_bytes": 1 << 20},
        )
        async with connect(gateway, "gateway") as bus:
            added = TenantRecord(name, "api", "active", "own")
            await tenant_records(bus).change(lambda had: had if added in had else [*had, added])

    try:
        server.wait_for(NatsServer.ready_line)
        keeper = deployment.spawn(*command, f"--pid-file={pid}")
        await add_tenant("early", "first")
        await reloaded(1)

        write_private(deployment.folder / "tailrace.toml", config + "[tenants.acme]\n")
        keeper.wait_for("acme must hold that user's password")
        write_private(passwords / "GATEWAY", "second")
        write_private(passwords / "acme", "own")
        await reloaded(2)
        await add_tenant("late", "second")
        await reloaded(3)
        for tenant in "early", "acme", "late":
            url = f"nats://{tenant}:own@{address}"
            await (await nats.connect(url, allow_reconnect=False)).close()
    finally:
        server.kill()


@pytest.mark.parametrize("password", ["", "p@ss", 'a"b', "$NATS_PASSWORD_x", "é"])
def test_a_password_that_would_not_fit_a_url_is_refused(passwords, password, monkeypatch):
    monkeypatch.chdir(passwords)
    (passwords / "LEDGER").write_text(password, encoding="utf-8")
    with pytest.raises(ConfigError, match="LEDGER: a password goes into URLs"):
        AccountsFile(passwords / "accounts.conf", passwords)
