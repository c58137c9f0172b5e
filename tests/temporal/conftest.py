import secrets
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import temporalio.client

from tailrace import Client
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.dev.process import Process
from tests.memory.conftest import provider, settings_overrides  # noqa: F401
from tests.support.servers import TOKENS
from tests.temporal.harness import Harness

CONDA_TOOL = Path(__file__).parents[2] / "scripts/conda-tool"
LONG_HISTORY = 80
"""Events, after which the server suggests a new history."""


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    found = subprocess.run([CONDA_TOOL, "temporal"], capture_output=True, text=True)
    if found.returncode:
        pytest.skip("No `temporal`: install its CLI, or micromamba and `scripts/setup --for-tests`")
    port = free_port()
    command = [found.stdout.strip(), "server", "start-dev", "--headless", "--ip", LOOPBACK]
    command += ["--port", str(port), "--disable-config-file", "--disable-config-env"]
    command += ["--dynamic-config-value", f"limit.historyCount.suggestContinueAsNew={LONG_HISTORY}"]
    server = Process("temporal", command, log=tmp_path_factory.mktemp("temporal") / "log")
    try:
        server.wait_for(f":{port}")
        yield f"{LOOPBACK}:{port}"
    finally:
        server.kill()


@pytest.fixture
async def flows(temporal_address, stack):
    async with AsyncExitStack() as closing:
        client = await closing.enter_async_context(Client(stack.url, TOKENS["acme"]))
        temporal = await temporalio.client.Client.connect(temporal_address, identity="test")
        yield Harness(temporal, client, stack.url, secrets.token_hex(4), closing)
