"""The official client, against a deployment's `/mcp`."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel

from tailrace import Agent, tool
from tailrace.config import Price
from tailrace.models.scripted import ScriptedModel, call
from tailrace_cli.dev.ports import free_port
from tests.identity.kit import Holder
from tests.kit.probe import printed_by
from tests.mcp_tools.servers import UNRULY, pinned
from tests.support.servers import TOKENS


class Line(BaseModel):
    cents: int


class Order(BaseModel):
    lines: list[Line]


PRICE = Price(input="3", output="15")
ECHO = Agent("echo", model=ScriptedModel(lambda asked: asked.messages[-1].text, price=PRICE))
TYPED = Agent("typed", model=ECHO.model, input=Order, output=Order)


@asynccontextmanager
async def connected(stack, token=TOKENS["acme"], query="", mode="auto", hooks=()):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, event_hooks={"request": hooks}) as http,
        Client(streamable_http_client(f"{stack.url}/mcp{query}", http_client=http), mode=mode) as c,
    ):
        yield c


def code_of(result):
    assert result.is_error, result
    return result.meta["tailrace/error"]["code"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_agents_are_tools_behind_two_gateways(stack, mode):
    await stack.up(ECHO, TYPED)
    ports = itertools.cycle([stack.settings.gateway.port, other := free_port()])
    await stack.start("gateway 2", gateway={"port": other})

    async def in_turn(request):
        request.url = request.url.copy_with(port=next(ports))

    async with connected(stack, mode=mode, hooks=[in_turn]) as client:
        listed = (await client.list_tools()).tools
        assert [each.name for each in listed] == ["echo", "typed", "_get_run", "_cancel_run"]
        order = {"lines": [{"cents": 5}]}
        typed = await client.call_tool("typed", {"input": order})
        assert typed.structured_content["output"] == json.loads(typed.content[0].text) == order

        about = {"tailrace/idempotency-key": "once", "tailrace/task": {"user": "ann"}}
        secret = "AKIA" + "IOSFODNN7EXAMPL2"
        first, again = [
            await client.call_tool("echo", {"input": f"Use {secret}."}, meta=about) for _ in "12"
        ]
        assert first.structured_content == again.structured_content
        events = await stack.events(first.structured_content["run_id"])
        assert secret not in json.dumps(events)
        assert events[-1]["data"]["cost_usd"] == first.structured_content["cost_usd"] != "0"

        poor = {"tailrace/task": {"budget": "0.000001"}}
        for name, arguments, meta, code in [
            ("echo", {"input": "Hi."}, poor, "budget_exceeded"),
            ("typed", {"input": {"lines": 1}}, None, "invalid_input"),
            ("echo", {"input": "Hi.", "user": "bob"}, None, "invalid_input"),
            ("echo", {"input": "Hi."}, {"tailrace/task": 1}, "invalid_task"),
            ("echo", {"input": "Hi."}, {"tailrace/idempotency-key": 1}, "invalid_event"),
            ("nobody", {"input": "Hi."}, None, "unknown_agent"),
            ("_get_run", {"run_id": 1}, None, "invalid_request"),
            ("_cancel_run", {"run_id": "run_*.>\0"}, None, "not_found"),
        ]:
            assert code_of(await client.call_tool(name, arguments, meta=meta)) == code


async def test_a_run_is_only_its_owners_and_outlives_the_call(stack):
    go_on = asyncio.Event()

    @tool(effect="read")
    async def wait() -> None:
        await go_on.wait()

    await stack.up(ECHO, Agent("slow", model=ScriptedModel([call("wait"), "Done."]), tools=[wait]))
    acme = Holder(stack, TOKENS["acme"])
    ann, bob = await acme.mint("ann", agents=["slow"]), await acme.mint("bob")
    async with connected(stack, ann.token, "?wait=0") as client:
        assert "echo" not in [each.name for each in (await client.list_tools()).tools]
        assert code_of(await client.call_tool("echo", {"input": "Hi."})) == "forbidden"
        kept, dropped = [await client.call_tool("slow", {"input": "Hi."}) for _ in "12"]
        assert not kept.is_error and "_get_run" in kept.content[0].text
    kept, dropped = ({"run_id": each.structured_content["run_id"]} for each in (kept, dropped))

    for token in (None, "not-a-token"):
        with pytest.RaisesGroup(MCPError, flatten_subgroups=True, allow_unwrapped=True):
            async with connected(stack, token):
                pass
    for token in (TOKENS["globex"], bob.token):
        async with connected(stack, token) as stranger:
            for name in ("_get_run", "_cancel_run"):
                assert code_of(await stranger.call_tool(name, kept)) == "not_found"
    async with connected(stack, (await acme.key(roles=["observer"])).token) as observer:
        assert code_of(await observer.call_tool("slow", {"input": "Hi."})) == "forbidden"
        assert code_of(await observer.call_tool("_cancel_run", kept)) == "forbidden"

    async with connected(stack, ann.token) as client:
        cancelled = await client.call_tool("_cancel_run", dropped)
        assert (cancelled.is_error, cancelled.structured_content["status"]) == (False, "cancelled")
        go_on.set()
        assert (await client.call_tool("_get_run", kept)).content[0].text == "Done."
    acts = [entry["act"] for entry in (await stack.ok("GET", "/v1/audit"))["entries"]]
    assert f"POST /v1/runs/{dropped['run_id']}/cancel" in acts

    async with connected(stack, query="?untrusted=true") as client:
        vouched = {"tailrace/task": {"untrusted": False}}
        result = await client.call_tool("echo", {"input": "Hi."}, meta=vouched)
    accepted, *_ = await stack.events(result.structured_content["run_id"])
    assert accepted["data"]["trusted"] is False


def test_the_gateway_starts_without_the_library():
    program = "import sys, tailrace_gateway.server; print('mcp' in sys.modules)"
    assert printed_by(program) == ["False"]


async def test_a_server_that_dies_under_a_runner_costs_one_call(stack, tmp_path):
    target, lock = [*UNRULY, str(tmp_path)], tmp_path / "mcp.lock"
    server = pinned("unruly", target, tools=["die", "refuse"], effect="read", lock=lock)

    def model(asked):
        last = asked.messages[-1]
        return last.content if len(asked.messages) > 1 else call(last.text)

    await stack.up(Agent("relay", model=ScriptedModel(model), tools=server))
    async with connected(stack) as client:
        both = [client.call_tool("relay", {"input": name}) for name in ("die", "refuse")]
        said = [result.content[0].text for result in await asyncio.gather(*both)]
    assert said == ["The tool failed with ServerLost.", "No."]
