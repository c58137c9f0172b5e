"""Agents, their runners and queues, the stop switch, and the playground."""

from typing import Any

from starlette.responses import Response

from tailrace.errors import NotFound
from tailrace_gateway.console import forms
from tailrace_gateway.console.visit import Page, View, Visit, go_to, if_allowed, view
from tailrace_schemas.api import AgentList, Submitted, SwitchList
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.oversight import Activity
from tailrace_schemas.task import TASK_REQUESTED

SOURCE = "/tailrace/console"


async def _state(visit: Visit) -> dict[str, Any]:
    activity = await if_allowed(visit.ask(Activity, "GET /v1/activity"))
    switches = await if_allowed(visit.ask(SwitchList, "GET /v1/switches"))
    on = switches.switches if switches else []
    return {
        "activity": {each.agent: each for each in activity.agents} if activity else {},
        "switches": [each for each in on if each.tenant in (None, visit.caller.tenant)],
    }


async def _named(visit: Visit) -> AgentSpec:
    for spec in (await visit.ask(AgentList, "GET /v1/agents")).agents:
        if spec.name == visit.path("name"):
            return spec
    raise NotFound(f"There is no agent named {visit.path('name')[:64]!r}.")


def _fields(visit: Visit, spec: AgentSpec) -> list[forms.Field]:
    return forms.AS_JSON if visit.asked("as") == "json" else forms.fields_of(spec.input_schema)


async def agents(visit: Visit) -> View:
    found = (await visit.ask(AgentList, "GET /v1/agents")).agents
    return view("agents", agents=sorted(found, key=lambda spec: spec.name), **await _state(visit))


async def agent(visit: Visit) -> View:
    spec = await _named(visit)
    return view("agent", agent=spec, fields=_fields(visit, spec), **await _state(visit))


async def submit(visit: Visit) -> Response:
    spec = await _named(visit)
    task = {
        "agent": spec.name,
        "input": forms.input_from(_fields(visit, spec), visit.form),
        "stream": "stream" in visit.form,
        "untrusted": "untrusted" in visit.form,
        **{name: visit.filled(name) for name in ("user", "session", "budget")},
    }
    event = {"specversion": "1.0", "type": TASK_REQUESTED, "source": SOURCE, "data": task}
    made = await visit.ask(Submitted, "POST /v1/tasks", event | {"id": visit.repeat_id})
    return go_to("runs", made.run_id)


async def stop(visit: Visit) -> Response:
    reason = visit.form.get("reason", "")
    switch = {"tenant": visit.caller.tenant, "agent": visit.filled("agent"), "reason": reason}
    await visit.respond("POST /v1/switches", switch)
    return go_to("agents", done="stopped")


async def resume(visit: Visit) -> Response:
    which = {name: visit.filled(name) for name in ("tenant", "agent")}
    await visit.respond("DELETE /v1/switches", **which)
    return go_to("agents", done="resumed")


PAGES = [
    Page("GET", "/agents", agents),
    Page("GET", "/agents/{name}", agent),
    Page("POST", "/agents/{name}", submit, agent),
    Page("POST", "/switches/stop", stop, agents),
    Page("POST", "/switches/resume", resume, agents),
]
