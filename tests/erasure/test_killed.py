"""An erasure whose gateway is killed midway, as real processes."""

import asyncio
import json
import sys

import aiohttp
import pytest

from tailrace.bus.journal import JetStreamJournal
from tailrace_cli.services import READY
from tests.erasure.searching import ADA, MARK, in_files, in_nats, in_postgres, journals
from tests.gateway.kit import echo
from tests.support.servers import OPERATOR_TOKEN, TOKENS
from tests.support.waiting import eventually

# The gateway is killed with a journal half removed.
DYING = """
import os, signal, sys
from tailrace_cli.main import main
from tailrace_gateway.shredder import Shredder

shred = Shredder.shred

async def shred_and_die(self, stream, sequence):
    removed = await shred(self, stream, sequence)
    if stream.startswith("JOURNAL"):
        os.kill(os.getpid(), signal.SIGKILL)
    return removed

Shredder.shred = shred_and_die
sys.argv = ["tailrace", "serve", "gateway"]
main()
"""


async def test_it_finishes_with_nobody_asking_again(
    stack, bus, deployment, nats_server, postgres_url
):
    await stack.up(echo())
    await stack.start("memory")
    runs = [await stack.submit("echo", MARK, user=ADA) for _ in range(3)]
    for run in runs:
        await stack.result(run)
    await stack.stop("gateway")

    config = f"""
        app = "agents"
        nats_url = "{nats_server.url}"
        postgres_url = "{postgres_url}"
        operator_token = "{OPERATOR_TOKEN}"
        gateway = {{ port = {stack.settings.gateway.port} }}
        tenants.acme.token = "{TOKENS["acme"]}"
    """
    deployment.write(config, dying=DYING)
    tailrace, deployment.command = deployment.command, sys.executable
    gateway = deployment.spawn("dying.py")
    deployment.command = tailrace
    await asyncio.to_thread(gateway.wait_for, READY)
    with pytest.raises(aiohttp.ClientError):
        await stack.http("DELETE", f"/v1/users/{ADA}")
    journal = JetStreamJournal(bus)
    assert sum([bool(await journal.buried("acme", run)) for run in runs]) == 1
    assert journals(in_files(nats_server))

    await stack.start("gateway")

    async def is_gone():
        return not await in_postgres(postgres_url)

    await eventually(is_gone, interval=0.1)
    assert await in_nats(nats_server) | journals(in_files(nats_server)) == set()

    await stack.result(await stack.submit("echo", MARK, user=ADA))
    env = {"TAILRACE_URL": stack.url}
    done = await asyncio.to_thread(deployment.cli, "erase", ADA, "--json", env=env)
    assert json.loads(done.stdout)["removed"]["runs"] == 1
