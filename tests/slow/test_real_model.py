"""The main job against a real model: `pytest -m slow -s tests/slow/test_real_model.py`.

It installs PyTorch and Transformers under .cache/, unless TRANSFORMERS_COMMAND names an installed
`transformers`, and downloads the model from Hugging Face.
"""

import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.process import Process
from tailrace_schemas.money import to_nanos
from tests.gateway.kit import REPOSITORY
from tests.gateway.products import serve_products
from tests.support.fake_provider import Bill
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# This model can neither call tools nor keep to a JSON Schema, so its answer is text.
AGENTS = """
from pydantic import BaseModel
from tailrace import Agent

class Question(BaseModel):
    text: str

support = Agent("support", instructions="Answer in one short sentence.", input=Question)
"""


@pytest.fixture
def transformers():
    if named := os.environ.get("TRANSFORMERS_COMMAND"):
        return Path(named)
    venv = REPOSITORY / ".cache/transformers"
    if not (venv / "installed").exists():
        subprocess.run(["python3.11", "-m", "venv", venv], check=True)
        wanted = ["torch==2.13.0", "transformers[serving]"]
        subprocess.run([venv / "bin/pip", "install", *wanted], check=True)
        (venv / "installed").touch()
    return venv / "bin/transformers"


@pytest.fixture
async def model_server(transformers, tmp_path):
    port = free_port()
    command = [transformers, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    server = Process("transformers serve", command, log=tmp_path / "serve.log", cwd=tmp_path)

    def is_serving():
        if server.exit_code is not None:
            pytest.fail(server.output())
        return "Uvicorn running" in server.output()

    try:
        await eventually(is_serving, timeout=1200, interval=0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop()


@asynccontextmanager
async def metered(server_url):
    """A URL that leads to the server, and a bill from the usage that the server itself reports."""
    bill = Bill()

    async def forward(request):
        async with session.post(server_url + request.path, json=await request.json()) as response:
            answer = await response.json()
        if response.ok:
            bill.calls += 1
            bill.input_tokens += answer["usage"]["prompt_tokens"]
            bill.output_tokens += answer["usage"]["completion_tokens"]
        return web.json_response(answer, status=response.status)

    runner, port = web.ServerRunner(web.Server(forward)), free_port()
    await runner.setup()
    async with aiohttp.ClientSession() as session:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            yield f"http://127.0.0.1:{port}/v1", bill
        finally:
            await runner.cleanup()


async def test_a_real_model_answers_and_the_ledger_equals_its_count(model_server, deployment):
    async with metered(model_server) as (base_url, bill):
        results, usage = await serve_products(deployment, AGENTS, base_url, MODEL)

    for result in results:
        print(f"${result['cost_usd']}  {result['output']!r}")
    print(f"The server counted {bill}; the ledger says ${usage['spent_usd']}.")
    assert all(result["output"].strip() for result in results)
    assert sum(result["usage"]["output_tokens"] for result in results) == bill.output_tokens
    assert (bill.calls, bill.nanos) == (4, to_nanos(usage["spent_usd"]))
