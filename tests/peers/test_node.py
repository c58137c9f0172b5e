"""The docs' example for other languages."""

import json
from functools import partial
from pathlib import Path

from tests.peers.agents import ECHO
from tests.peers.node import node, require_packages

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"


async def test_a_result_waits_for_a_script_that_was_not_running(stack, nats_server):
    require_packages(EXAMPLE)
    url = nats_server.tenant_url("acme")
    script = partial(node, EXAMPLE / "tasks.mjs", NATS_URL=url, TENANT="acme")
    await stack.up(ECHO)
    await stack.ok("PUT", "/v1/consumers/shop")

    for _ in range(2):
        await script("send", "first", "echo", '"Hello."')
    first = json.loads(await script("receive", "shop", "1"))
    assert first == {"task_id": "first", "status": "completed", "output": "Hello.", "error": None}

    await script("send", "second", "nobody", '"Hello."')
    second = json.loads(await script("receive", "shop", "1"))
    assert (second["task_id"], second["error"]["code"]) == ("second", "unknown_agent")
    assert (await stack.ok("GET", "/v1/consumers"))["consumers"][0]["pending"] == 0
