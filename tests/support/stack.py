"""All four services in the test's own event loop, on real NATS and Postgres, each as its own user.

async def test_it(stack):
    await stack.up(Agent("echo", model=ScriptedModel(["Hello."])))
    await stack.stop("ledger")
    run = await stack.submit("echo", "Hi.")
    await stack.start("ledger")
    assert (await stack.result(run))["output"] == "Hello."
"""

import asyncio
import itertools
import json
import secrets
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import aiohttp
import nats
import pytest

from tailrace.bus import connect, connect_pool, connect_service
from tailrace.config import DEFAULT_POOL, PoolConfig, ServiceUrls, runner_of
from tailrace_runner.server import register
from tailrace_schemas.task import TASK_REQUESTED
from tests.support.servers import OPERATOR_TOKEN, TOKENS, service_urls
from tests.support.waiting import eventually

STRUCTURED = {"Content-Type": "application/cloudevents+json"}
_ids = itertools.count(1)


def task_event(agent, input="Hi.", *, id=None, source="/tests", **data):
    return {
        "specversion": "1.0",
        "type": TASK_REQUESTED,
        "source": source,
        "id": id or f"task-{next(_ids)}",
        "data": {"agent": agent, "input": input, **data},
    }


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def problem(self):
        """The status and the error code."""
        assert self.headers["Content-Type"] == "application/problem+json", self
        return self.status, self.json["code"]


class Stack:
    """A service's name may carry a label, to run several: `gateway 2`, `runner billing`."""

    def __init__(self, make_settings, nats_server, monkeypatch, session, closing):
        self._make_settings = make_settings
        self._nats_server = nats_server
        self._monkeypatch = monkeypatch
        self._closing = closing
        self._running = {}
        self._urls = {}
        self.session = session
        self.settings = self._settings_with()
        self.url = f"http://127.0.0.1:{self.settings.gateway.port}"

    def _settings_with(self, **overrides):
        settings = self._make_settings(**overrides)
        return settings.model_copy(update={"app": None if settings.pools else "agents"})

    def _hosting(self, settings, pool, agents):
        """Settings in which the pool's module holds these agents."""
        module = ModuleType(f"agents_{secrets.token_hex(4)}")
        vars(module).update({f"agent_{n}": agent for n, agent in enumerate(agents)})
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        pools = settings.all_pools | {pool: PoolConfig(app=module.__name__)}
        return settings.model_copy(update={"app": None, "pools": pools})

    async def settings_of(self, service, settings=None):
        """With the service's own NATS user and Postgres role."""
        settings = settings or self.settings
        database = settings.postgres_url.get_secret_value()
        if database not in self._urls:
            self._urls[database] = await service_urls([self._nats_server], database)
        own = {service: ServiceUrls(**self._urls[database][service])}
        return settings.model_copy(update={"services": own}).for_service(service)

    async def up(self, *agents, without=(), **overrides):
        """Start every service. Without a runner, the agents are still registered."""
        self.agents = agents
        for name in ("guardrail", "ledger", "gateway", "runner"):
            if name not in without:
                await self.start(name, **overrides)
        if "runner" in without and agents:
            await self.register(*agents)
        return self

    async def register(self, *agents, pool=DEFAULT_POOL):
        settings = self._hosting(await self.settings_of(runner_of(pool)), pool, agents)
        async with connect_pool(settings, pool) as bus:
            await register(settings, bus)

    async def start(self, name, *agents, pool=DEFAULT_POOL, **overrides):
        """Start one service, with further changes to its settings. A runner takes its agents."""
        assert name not in self._running
        service = name.split()[0]
        settings = self._settings_with(**overrides)
        running = import_module(f"tailrace_{service}.server").running
        if service == "runner":
            settings = self._hosting(settings, pool, agents or self.agents)
            settings = await self.settings_of(runner_of(pool), settings)
            connected = connect_pool(settings, pool)
        else:
            if not self._urls:
                async with connect(settings, "test"):
                    pass  # As a gateway that has run before would have, this declares the streams.
            settings = await self.settings_of(service, settings)
            connected = connect_service(settings, service)
        ready, leave = asyncio.get_running_loop().create_future(), asyncio.Event()

        async def serve():
            async with connected as bus, running(settings, bus):
                ready.set_result(None)
                await leave.wait()

        task = asyncio.create_task(serve())
        await asyncio.wait([ready, task], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        self._running[name] = task, leave

    async def stop(self, name):
        """As SIGTERM does. Raises whatever has brought the service down."""
        task, leave = self._running.pop(name)
        leave.set()
        await task

    async def down(self):
        async with AsyncExitStack() as each:
            for name in list(self._running):
                each.push_async_callback(self.stop, name)

    def headers(self, who="acme"):
        token = OPERATOR_TOKEN if who == "operator" else TOKENS[who]
        return {"Authorization": f"Bearer {token}"}

    async def http(self, method, path, body=None, *, who="acme", headers=None, **query):
        """`body` is bytes or a JSON value; `who` is a tenant, "operator" or None."""
        async with self.session.request(
            method,
            self.url + path,
            data=body if body is None or isinstance(body, bytes) else json.dumps(body).encode(),
            headers=(self.headers(who) if who else {}) | (headers or {}),
            params=query,
            skip_auto_headers=["Content-Type"],
        ) as response:
            return Answer(response.status, response.headers, await response.read())

    async def ok(self, method, path, body=None, **options):
        answer = await self.http(method, path, body, **options)
        assert answer.status < 300, answer
        return answer.json if answer.body else None

    async def offer(self, event, who="acme"):
        """The gateway's answer to a task event, whatever it is."""
        return await self.http("POST", "/v1/tasks", event, who=who, headers=STRUCTURED)

    async def submit(self, agent, input="Hi.", *, who="acme", **task):
        answer = await self.offer(task_event(agent, input, **task), who)
        assert answer.status == 202, answer
        return answer.json["run_id"]

    async def view(self, run, who="acme"):
        return await self.ok("GET", f"/v1/runs/{run}", who=who)

    async def reaches(self, run, status, who="acme"):
        """The run's view, once it has this status."""

        async def look():
            view = await self.view(run, who)
            assert view["status"] == status, view
            return view

        return await eventually(look)

    async def result(self, run, who="acme"):
        view = await self.ok("GET", f"/v1/runs/{run}", who=who, wait=40)
        assert "output" in view, view
        return view

    async def events(self, run, who="acme"):
        """The run's events so far."""
        answer = await self.http("GET", f"/v1/runs/{run}/events", who=who, follow="false")
        assert answer.status == 200, answer
        lines = answer.body.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]

    async def nats(self, tenant="acme"):
        """A plain client in the tenant's own account, closed when the test ends."""
        client = await nats.connect(self._nats_server.tenant_url(tenant))
        self._closing.push_async_callback(client.close)
        return client

    async def subscribed(self, subject, tenant="acme"):
        """A subscription of the tenant's, once the server knows of it."""
        client = await self.nats(tenant)
        subscription = await client.subscribe(subject)
        await client.flush()
        await client.flush()  # The first ping may overtake what is still buffered.
        return subscription


@pytest.fixture
async def stack(make_settings, nats_server, monkeypatch):
    """Nothing runs until `await stack.up(*agents)`. Its settings change as `settings` do."""
    async with AsyncExitStack() as closing:
        session = await closing.enter_async_context(aiohttp.ClientSession())
        # A test may end with a model call held up for ever, which a drain would wait for.
        quick_drain = partial(make_settings, runner={"drain": 0.2})
        stack = Stack(quick_drain, nats_server, monkeypatch, session, closing)
        closing.push_async_callback(stack.down)
        yield stack
