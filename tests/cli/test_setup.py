"""What `tailrace setup` prints is given to real servers, as the manual says."""

import os
import re
import subprocess

import asyncpg
import nats

from tailrace.bus import connect, connect_service
from tailrace.bus.control import tenant_records
from tailrace.config import Settings
from tailrace_cli.dev.nats_server import NatsServer, find_nats_server
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_roles import url_as
from tailrace_cli.dev.process import Process
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas.tenants import TenantRecord
from tests.support.waiting import eventually

CONFIG = 'app = "agents"\n[tenants.acme-eu]\n'


async def test_the_nats_configuration_works_and_is_kept_current(deployment, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    options = "--listen", address, "--store-dir", str(tmp_path), "--server-version", "2.9"
    accounts, pid_file = tmp_path / "accounts.conf", tmp_path / "pid"
    printed = (
        deployment.write(CONFIG).cli("setup", "nats", *options, "--include", accounts.name).stdout
    )
    deployment.cli("setup", "accounts", str(accounts))
    (config := tmp_path / "nats.conf").write_text(printed)
    users = re.findall(r"\$NATS_PASSWORD_(\w+)", accounts.read_text())
    assert users == ["GATEWAY", "LEDGER", "GUARDRAIL", "MEMORY", "POOL_default", "acme_eu"]
    env = os.environ | {f"NATS_PASSWORD_{user}": f"of{user}" for user in users}
    server = Process(
        "nats", [find_nats_server(), "-c", config, "-P", pid_file], log=tmp_path / "log", env=env
    )
    try:
        server.wait_for(NatsServer.ready_line)
        gateway, ledger = (Settings(nats_url=f"nats://{u}:of{u}@{address}") for u in users[:2])
        async with connect(gateway, "gateway") as one, connect_service(ledger, "ledger") as other:
            assert one.seal("acme", "run") == other.seal("acme", "run")
            url = {"TAILRACE_NATS_URL": gateway.nats_url.get_secret_value()}
            deployment.spawn("setup", "accounts", str(accounts), f"--pid-file={pid_file}", env=url)
            await tenant_records(one).change(lambda _: [TenantRecord("new", "api", "active", "pw")])
            await eventually(lambda: server.output().count("Reloaded server configuration") == 2)
            await (await nats.connect(f"nats://new:pw@{address}", allow_reconnect=False)).close()
    finally:
        server.kill()


async def test_the_sql_can_be_run_twice(deployment, postgres_url):
    sql = deployment.write(CONFIG).cli("setup", "postgres").stdout
    variables = [f"--set={service}_password=password-of-{service}" for service in WITH_SCHEMAS]
    psql = ["psql", "--set=ON_ERROR_STOP=1", *variables, postgres_url]
    for _ in range(2):
        subprocess.run(psql, input=sql, text=True, check=True)  # noqa: ASYNC221
    db = await asyncpg.connect(url_as("ledger", "password-of-ledger", postgres_url))
    assert await db.execute("CREATE TABLE ledger.mine ()") == "CREATE TABLE"
    await db.close()
