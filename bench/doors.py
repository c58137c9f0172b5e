"""Each way in, as a product would use it: a function that runs one task and returns its output."""

import asyncio
import html
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from subprocess import PIPE

import aiohttp
import msgspec
import nats

from bench.stack import TAILRACE, Stack
from bench.workload import QUESTION
from tailrace import Agent, Client
from tailrace.config import Settings

type Run = Callable[[], Awaitable[object]]

_CSRF = re.compile(r'name="csrf" value="([^"]+)"')
_OUTPUT = re.compile(r'id="output"><h2>Output</h2>(?:\s*<[^>]+>)*([^<]*)')


@asynccontextmanager
async def over_nats(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    """A plain nats-py client, with only the tenant's URL."""
    connection = await nats.connect(stack.tenants[tenant]["nats_url"])
    stream = connection.jetstream(timeout=30)
    waiting: dict[str, asyncio.Future[object]] = {}

    async def on_result(message) -> None:
        result = msgspec.json.decode(message.data)["data"]
        if answer := waiting.pop(result["task_id"], None):
            answer.set_result(result["output"] or result["error"])

    async def run() -> object:
        task = task_event(agent, text)
        answer = waiting[task["id"]] = asyncio.get_running_loop().create_future()
        await stream.publish("tailrace.tasks", msgspec.json.encode(task))
        return await answer

    await connection.subscribe(f"tailrace.results.{agent}", cb=on_result)
    try:
        yield run
    finally:
        await connection.close()


@asynccontextmanager
async def over_http(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    async with Client(stack.gateway, stack.tenants[tenant]["token"]) as client:

        async def run() -> object:
            return (await client.run(agent, text)).output

        yield run


@asynccontextmanager
async def over_sse(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    async with Client(stack.gateway, stack.tenants[tenant]["token"]) as client:

        async def run() -> object:
            return [piece async for piece in client.stream(agent, text)][-1].output

        yield run


@asynccontextmanager
async def over_mcp(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    async with _json_rpc(stack, tenant, "/mcp", {"Mcp-Protocol-Version": "2025-06-18"}) as call:

        async def run() -> object:
            result = await call("tools/call", {"name": agent, "arguments": {"input": text}})
            return result["content"][0]["text"]

        yield run


@asynccontextmanager
async def over_a2a(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    async with _json_rpc(stack, tenant, f"/a2a/{agent}", {"A2A-Version": "1.0"}) as call:

        async def run() -> object:
            message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER"}
            result = await call("SendMessage", {"message": message | {"parts": [{"text": text}]}})
            return result["task"]["artifacts"][0]["parts"][0]["text"]

        yield run


@asynccontextmanager
async def _json_rpc(stack: Stack, tenant: str, path: str, headers: dict[str, str]):
    """Not the protocols' own clients, whose time is not the door's."""
    headers = headers | {
        "Authorization": f"Bearer {stack.tenants[tenant]['token']}",
        "Accept": "application/json, text/event-stream",
    }
    async with aiohttp.ClientSession(stack.gateway, headers=headers) as http:

        async def call(method: str, params: dict[str, object]):
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            async with http.post(path, json=request) as response:
                answer = await response.json()
            if "result" not in answer:
                raise AssertionError(f"{path} answered {answer}")
            return answer["result"]

        yield call


@asynccontextmanager
async def over_cli(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    async def run() -> object:
        command = TAILRACE, "run", agent, "-", "--tenant", tenant, "--json"
        process = await asyncio.create_subprocess_exec(
            *command, cwd=stack.folder, stdin=PIPE, stdout=PIPE
        )
        printed, _ = await process.communicate(text.encode())
        return msgspec.json.decode(printed)["output"]

    yield run


@asynccontextmanager
async def over_console(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    """A browser's requests: the playground's form, the run's page, its news, and the page again."""
    jar, headers = aiohttp.CookieJar(unsafe=True), {"Origin": stack.gateway}
    async with aiohttp.ClientSession(
        stack.gateway, cookie_jar=jar, headers=headers, raise_for_status=True
    ) as http:

        async def page(path: str, form: dict[str, str] | None = None) -> tuple[str, str]:
            async with http.request("POST" if form else "GET", path, data=form) as response:
                return response.url.path, await response.text()

        async def run() -> object:
            # The same form would name the same run.
            form = {"csrf": csrf, "f0": text, "once": uuid.uuid4().hex}
            path, shown = await page(f"/agents/{agent}", form)
            if not _OUTPUT.search(shown):
                await page(f"{path}/live")
                _, shown = await page(path)
            return html.unescape(_OUTPUT.findall(shown)[0].strip())

        await page("/sign-in", {"token": stack.tenants[tenant]["token"]})
        csrf = _CSRF.findall((await page(f"/agents/{agent}"))[1])[0]
        yield run


@asynccontextmanager
async def stepped(
    stack: Stack, agent: str, tenant: str = "acme", text: str = QUESTION
) -> AsyncIterator[Run]:
    """What Temporal's workflow asks of the gateway, without Temporal's own time."""
    async with Client(stack.gateway, stack.tenants[tenant]["token"]) as client:

        async def run() -> object:
            run_id = await client.submit(agent, text, stepped=True)
            while not (at := await client.position(run_id, wait=30)).has_ended:
                await client.advance(at)
            return (await client.result(run_id)).output

        yield run


def in_process(agent: Agent, settings: Settings, text: str = QUESTION) -> Run:
    async def run() -> object:
        return (await agent.run(text, settings=settings)).output

    return run


def task_event(agent: str, text: str = QUESTION) -> dict[str, object]:
    return {
        "specversion": "1.0",
        "type": "tailrace.task.requested.v1",
        "source": "/bench",
        "id": uuid.uuid4().hex,
        "data": {"agent": agent, "input": text, "user": "u1"},
    }
