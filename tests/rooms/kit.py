"""People with their own tokens, and agents that say what they were told."""

import json
from contextlib import suppress

import pytest

from tailrace import Agent, Client
from tailrace.config import Price
from tailrace.models.scripted import ScriptedModel
from tailrace_schemas.conversation import Reply, UserMessage
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

SEATS = {"ann": "owner", "bob": "participant", "cat": "approver", "dan": "observer"}


class People:
    def __init__(self, stack):
        self.stack, self.clients = stack, []
        self.product = self.holding(TOKENS["acme"])

    def holding(self, token):
        self.clients.append(Client(self.stack.url, token))
        return self.clients[-1]

    async def named(self, *users, **wanted):
        minted = [await self.stack.ok("POST", "/v1/tokens", {"user": u, **wanted}) for u in users]
        return [self.holding(each["token"]) for each in minted]

    async def with_key(self, **wanted):
        made = await self.stack.ok("POST", "/v1/keys", {"name": "test", **wanted})
        return self.holding(made["token"]), made["id"]

    async def room(self, *agents, seats=SEATS, **options):
        return (await self.product.rooms.create(agents, seats, lead=agents[0], **options)).id

    async def entries(self, room, *kinds, count=None):
        """Those of these kinds, once there are so many."""

        async def look():
            found = (await self.product.rooms.entries(room, limit=200)).entries
            wanted = [entry for entry in found if not kinds or entry.kind in kinds]
            assert count in (None, len(wanted)), found
            return [wanted]

        return (await eventually(look))[0]

    async def endings(self, room, count):
        return await self.entries(room, "reply", "failed", count=count)


@pytest.fixture
async def people(stack):
    people = People(stack)
    yield people
    for client in people.clients:
        await client.aclose()


def heard(request):
    """Each message of the room as `name: text`, and any other as it is."""
    lines = []
    for message in request.messages:
        if isinstance(message, UserMessage):
            lines.append(message.text)
            with suppress(ValueError):
                said = json.loads(message.text)
                lines[-1] = f"{said.get('person') or said['agent']}: {said['text']}"
    return lines


def replies_in(request):
    return sum(isinstance(message, Reply) for message in request.messages)


def agent_of(name, script, **options):
    return Agent(name, model=ScriptedModel(script, price=Price(input="3", output="15")), **options)


def parrot(name="parrot", **options):
    return agent_of(name, lambda request: " | ".join(heard(request)), **options)
