"""Agents, and ways to look at a stack, that the gateway's tests share."""

import asyncio
import json
from pathlib import Path

import jsonschema_rs
from pydantic import BaseModel

from tailrace import Agent, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_schemas import subjects
from tests.support.stack import STRUCTURED
from tests.support.waiting import eventually

REPOSITORY = Path(__file__).parents[2]
EVENTS = jsonschema_rs.validator_for(
    json.loads((REPOSITORY / "schemas/generated/events.schema.json").read_text()),
    validate_formats=True,
)


class Ticket(BaseModel):
    subject: str
    count: int = 1


def echo(name="echo", **options):
    model = ScriptedModel(lambda request: request.messages[0].text[:1000])
    return Agent(name, model=model, **options)


class Gate:
    """Holds up whoever passes until it is opened, and notes who came."""

    def __init__(self):
        self.came = []
        self._open = asyncio.Event()

    async def pass_through(self, who):
        self.came.append(who)
        await self._open.wait()

    async def reached(self, times=1):
        await eventually(lambda: len(self.came) >= times)

    def open(self):
        self._open.set()

    def agent(self, name="held", **options):
        """Its one model call waits here."""

        async def script(request):
            await self.pass_through(request.messages[0].text)
            return "Done."

        return Agent(name, model=ScriptedModel(script), **options)


def payer(behave, *, timeout=30, price=None, **options):
    """An agent that makes one write, and then answers with what the write returned."""

    @tool(timeout=timeout)
    async def pay(amount: int) -> str:
        """Pay."""
        return await behave() or "Paid."

    def script(request):
        return call("pay", amount=5) if len(request.messages) == 1 else request.messages[-1].content

    return Agent("payer", model=ScriptedModel(script, price=price), tools=[pay], **options)


class Inbox:
    """What a plain subscriber receives. Every message must be one valid CloudEvent."""

    def __init__(self):
        self.messages = []

    @classmethod
    async def on(cls, client, subject="tailrace.results.*"):
        inbox = cls()

        async def keep(message):
            inbox.messages.append(message)

        await client.subscribe(subject, cb=keep)
        await client.flush()
        await client.flush()  # The first ping may overtake what is still buffered.
        return inbox

    @property
    def events(self):
        return [valid_event(message) for message in self.messages]

    async def take(self, count):
        await eventually(lambda: len(self.messages) >= count)
        return self.events

    async def by_task(self, count):
        return {event["data"]["task_id"]: event["data"] for event in await self.take(count)}


def valid_event(message):
    assert message.headers["Content-Type"] == "application/cloudevents+json"
    event = json.loads(message.data)
    EVENTS.validate(event)
    return event


async def publish(client, event, headers=STRUCTURED):
    body = event if isinstance(event, bytes) else json.dumps(event).encode()
    await client.jetstream().publish("tailrace.tasks", body, headers=headers, timeout=20)


def binary(event):
    """The headers and the body of an event in binary mode."""
    headers = {f"ce-{name}": value for name, value in event.items() if name != "data"}
    return headers, json.dumps(event["data"]).encode()


def kinds(events):
    return [event["type"].removeprefix("tailrace.").removesuffix(".v1") for event in events]


async def stored(bus, stream):
    return (await bus.stream_state(stream))["messages"]


async def intake_drains(bus, tenant="acme"):
    async def is_empty():
        return await stored(bus, subjects.intake_stream(tenant)) == 0

    await eventually(is_empty)


async def listed(stack, count, who="acme", **query):
    """The run list, once the index has this many that match."""

    async def look():
        runs = (await stack.ok("GET", "/v1/runs", who=who, limit=1000, **query))["runs"]
        assert len(runs) == count, runs
        return [runs]

    return (await eventually(look))[0]
