"""The plugin, in a project of its own."""

import asyncio
import json
import os
import sys

from tests.support.fake_openai import FakeOpenAI

CONNECTS = """
import socket, pytest

def connect():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
"""


async def run_pytest(*arguments):
    command = "-m", "pytest", "-p", "tailrace.pytest_plugin", "-q", "-rA", "--strict-markers"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, *command, *arguments),
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=asyncio.subprocess.PIPE,
    )
    lines = (await process.communicate())[0].decode().splitlines()
    ended = (line.split()[:2] for line in lines if line.startswith(("PASSED", "FAILED", "ERROR ")))
    return {test.partition("::")[2]: outcome for outcome, test in ended}


async def test_a_project_that_asks_for_nothing_gets_nothing(tmp_path):
    test = """
def test_it(request):
    import sys
    connect()
    assert not {"pydantic", "aiohttp", "tailrace.testing", "tailrace.watchdog"} & set(sys.modules)
    assert request.fixturenames == ["request"]
"""
    (tmp_path / "test_plain.py").write_text(CONNECTS + test)
    assert await run_pytest() == {"test_it": "PASSED"}


async def test_fixtures_markers_and_options(tmp_path):
    tests = """
from tailrace import Agent

def test_model(tailrace_cassette, tailrace_trace, tailrace_tenant, tool_context):
    result = Agent("a").run_sync("Hi.", tenant=tailrace_tenant, tracer=tailrace_trace)
    assert result.output == "Hello."
    tailrace_trace.assert_calls()
    assert tool_context(user="ada").tenant == tailrace_tenant

def test_plain(): connect()

@pytest.mark.allow_network
def test_allowed(): connect()

@pytest.mark.forbid_network("localhost")
def test_local(): connect()
"""
    (tmp_path / "test_mine.py").write_text(CONNECTS + tests)
    expected = dict.fromkeys(["test_model", "test_allowed", "test_local"], "PASSED")
    expected["test_plain"] = "FAILED"
    async with FakeOpenAI(["Hello."]) as fake:
        config = fake.config()
        price = ", ".join(f'{name} = "{rate}"' for name, rate in config.pop("price").items())
        table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in config.items())
        (tmp_path / "tailrace.toml").write_text(f"[models.smart]\n{table}price = {{{price}}}\n")
        assert await run_pytest("--tailrace-record", "--tailrace-forbid-network") == expected
        (tmp_path / "pytest.ini").write_text("[pytest]\ntailrace_forbid_network = true\n")
        assert await run_pytest() == expected
        assert len(fake.requests) == 1
    assert (tmp_path / "cassettes" / "test_mine" / "test_model.json").exists()
