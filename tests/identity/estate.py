"""One of everything, belonging to acme's user, and a request for each route that would reach it.

A new route is walked with no change here, unless it has a new kind of id, or a query or body
with a required field. Then the walk fails, and asks for a line in `ids` or `SAMPLES`.
"""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, urlencode

import msgspec
import pytest
from yarl import URL

from tailrace import Agent, ask_person
from tailrace.config import Price
from tailrace.models.scripted import ScriptedModel, call
from tests.gateway.kit import listed
from tests.gateway.travel import pending
from tests.support.deliveries import failed_delivery
from tests.support.stack import STRUCTURED, Answer, task_event

USER = "ann-of-acme"
CONTENT = "the-private-words"
MCP = {"Content-Type": "application/json", "Accept": "application/json"}
IN_BODY = "<the id>"
"""In a body, this stands for the request's last value."""
ASKING = "the run that asked"
A2A = {"A2A-Version": "1.0"}
PARAMETER = re.compile(r"{(\w+)[^}]*}")


def _reply(request):
    return call("ask_person", question=CONTENT) if request.messages[-1].text == "Ask." else CONTENT


AGENT = Agent(
    "echo", model=ScriptedModel(_reply, price=Price(input="3", output="15")), tools=[ask_person()]
)

# By the name of the route's query or body. Each write would change what is there.
SAMPLES = {
    "Resolution": {"outcome": "fail"},
    "Decision": {"decision": "deny"},
    "Step": {"step": 1},
    "NewMessage": {"text": "Another.", "to": [], "user": USER},
    "Seating": {"person": "another", "seat": "observer"},
    "StopTurn": {"agent": "echo"},
    "Advance": {"ordinal": 1},
    "NewSchedule": {"task": {"agent": "echo", "input": "Replaced.", "user": USER}, "delay": 1e6},
    "ScheduleOwner": {"user": USER},
    "MessageFilter": {"user": USER},
    "Switch": {"tenant": "acme"},
    "SwitchScope": {"tenant": "acme", "agent": "echo"},
    "NewKey": {"name": "another", "roles": ["user"]},
    "NewTenant": {"name": "another"},
    "NewToken": {"user": USER},
    "UsageFilter": {"by": "user"},
    "NewBudget": {"scope": "user", "name": USER, "usd": "1"},
    "WhichBudget": {"scope": "user", "name": USER},
    "ScanRequest": {"text": "Hello."},
    "PolicyDraft": {"autonomy": "propose"},
    "NewDocuments": {"documents": [{"id": "acme-memo", "text": "Replaced."}]},
    "DocumentIds": {"ids": ["acme-memo"]},
    "Mark": {"mark": 0},
    "Search": {"query": "private words"},
    "Whose": {"user": USER},
    "Listing": {"user": USER},
    "Writing": {"user": USER},
    "NewMemories": {"memories": [{"kind": "fact", "text": "Another."}]},
    "Walk": {"entity": "roof"},
    "MemoryIds": {"ids": []},
    "ProfileChange": {"fields": {"motto": "Replaced."}},
    "WorkingValue": {"value": "Replaced."},
    "NewTerms": {"terms": [{"term": "acme-term", "definition": "Replaced."}]},
    "Lookup": {"text": "What is an acme-term?"},
}


async def furnish(stack, acme, operator):
    """Return the id for each path parameter, by the path up to it. Nothing moves afterwards."""
    ended = await acme.submit("echo", CONTENT, user=USER, session="acme-chat")
    await stack.result(ended)
    await acme.submit("echo", "Ask.", user=USER)
    [asked] = await pending(stack)
    await operator.ok("POST", "/v1/switches", {"tenant": "acme", "agent": "echo"})
    waiting = await acme.submit("echo", CONTENT, user=USER)
    await acme.ok("PUT", "/v1/consumers/acme-shop")
    room = await acme.ok("POST", "/v1/rooms", {"title": CONTENT, "seats": {USER: "owner"}})
    await acme.ok("POST", f"/v1/rooms/{room['id']}/messages", {"text": CONTENT, "user": USER})
    later = {"task": {"agent": "echo", "input": CONTENT, "user": USER}, "delay": 1e7}
    await acme.ok("PUT", "/v1/schedules/acme-digest", later)
    await acme.ok("PUT", "/v1/budgets", {"scope": "user", "name": USER, "usd": "77"})
    for autonomy in ("ask", "default"):
        await acme.ok("PUT", "/v1/guard/policy", {"agent_autonomy": {CONTENT: autonomy}})
    documents = [{"id": "acme-memo", "text": CONTENT}]
    await acme.ok("POST", "/v1/collections/acme-notes/documents", {"documents": documents})
    fact = {"kind": "fact", "text": CONTENT}
    await acme.ok("POST", "/v1/memory", {"memories": [fact]}, user=USER)
    await acme.ok("PATCH", "/v1/memory/profile", {"fields": {"motto": CONTENT}}, user=USER)
    await acme.ok("PUT", "/v1/memory/working/acme-draft", {"value": CONTENT}, user=USER)
    term = {"term": "acme-term", "definition": CONTENT}
    await acme.ok("POST", "/v1/vocabulary", {"terms": [term]})
    key = await acme.key(name=CONTENT, roles=["user"])
    await operator.ok("POST", "/v1/tenants", {"name": "acme-eu"})
    await listed(stack, 1, status="completed")
    await listed(stack, 3)
    await stack.stop("runner")
    return {
        "/v1/runs/{id}": [ended, waiting],
        "/v1/approvals/{id}": [asked["id"]],
        ASKING: [asked["run_id"]],
        "/v1/sessions/{session}": ["acme-chat"],
        "/v1/consumers/{name}": ["acme-shop"],
        "/v1/rooms/{id}": [room["id"]],
        "/v1/schedules/{name}": ["acme-digest"],
        "/v1/deliveries/{id}": [await failed_delivery(stack, USER)],
        "/v1/keys/{id}": [key.made["id"]],
        "/v1/collections/{name}": ["acme-notes"],
        "/v1/collections/{name}/documents/{id}": ["acme-memo"],
        "/v1/tenants/{tenant}": ["acme-eu"],
        "/v1/users/{user}": [USER],
        "/v1/memory/working/{key}": ["acme-draft"],
        "/v1/vocabulary/terms/{term}": ["acme-term"],
    }


@dataclass(frozen=True)
class Request:
    route: object
    values: tuple
    query: dict
    body: object

    @property
    def target(self):
        values = iter(self.values)
        # Dots too, or the client would resolve `..` itself.
        path = PARAMETER.sub(
            lambda _: quote(next(values), safe="").replace(".", "%2E"), self.route.path
        )
        return f"{path}?{urlencode(self.query)}" if self.query else path

    def __repr__(self):
        return f"{self.route.method} {self.target} {self.data or ''}"

    @property
    def data(self):
        if self.body is None:
            return None
        last = msgspec.json.encode(self.values[-1])[1:-1] if self.values else b""
        return msgspec.json.encode(self.body).replace(IN_BODY.encode(), last)

    def with_id(self, place, value):
        return replace(self, values=(*self.values[:place], value, *self.values[place + 1 :]))

    async def send(self, stack, headers):
        async with stack.session.request(
            self.route.method,
            URL(stack.url + self.target, encoded=True),
            data=self.data,
            headers=headers | A2A | (MCP if self.route.path == "/mcp" else STRUCTURED),
            allow_redirects=False,
        ) as response:
            return Answer(response.status, response.headers, await response.read())


def requests_for(route, ids):
    path = PARAMETER.sub(r"{\1}", route.path)
    choices = [()]
    for found in PARAMETER.finditer(path):
        if path[: found.end()] not in ids:
            pytest.fail(f"Make a thing for {path[: found.end()]} in {__name__}.furnish.")
        choices = [(*values, each) for values in choices for each in ids[path[: found.end()]]]
    query, body = _sample(route.query) or {}, _sample(route.body)
    if path.endswith("/events"):
        query = {"follow": "false"}
    if path == "/v1/tasks":
        body = task_event("echo", user=USER)
    return [Request(route, values, query, body) for values in choices]


def _sample(shape):
    if shape is None:
        return None
    needs_one = any(field.required for field in msgspec.structs.fields(shape))
    if needs_one and shape.__name__ not in SAMPLES:
        pytest.fail(f"Add a {shape.__name__} to {__name__}.SAMPLES.")
    return SAMPLES.get(shape.__name__, {})
