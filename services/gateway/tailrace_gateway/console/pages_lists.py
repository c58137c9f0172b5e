"""Schedules, guards' verdicts, and deliveries."""

from functools import partial

from starlette.responses import Response

from tailrace_gateway.console.pages_runs import agent_names
from tailrace_gateway.console.visit import Page, View, Visit, go_to, view
from tailrace_schemas.deliveries import DeliveryList
from tailrace_schemas.oversight import RulingList
from tailrace_schemas.schedules import Schedule, ScheduleList


async def schedules(visit: Visit) -> View:
    found = await visit.ask(ScheduleList, "GET /v1/schedules", after=visit.asked("after"))
    return view("schedules", found=found)


def _which(visit: Visit) -> dict[str, str | None]:
    return {"name": visit.path("name"), "user": visit.asked("user")}


async def schedule(visit: Visit) -> View:
    found = await visit.ask(Schedule, "GET /v1/schedules/{name}", **_which(visit))
    return view("schedule", schedule=found)


async def switch(act: str, visit: Visit) -> Response:
    await visit.respond(f"POST /v1/schedules/{{name}}/{act}", **_which(visit))
    return go_to("schedules", visit.path("name"), user=visit.asked("user"), done=f"{act}d")


async def delete(visit: Visit) -> Response:
    await visit.respond("DELETE /v1/schedules/{name}", **_which(visit))
    return go_to("schedules", done="deleted")


async def verdicts(visit: Visit) -> View:
    filters = {name: visit.asked(name) for name in ("action", "agent")}
    found = await visit.ask(RulingList, "GET /v1/verdicts", **filters, after=visit.asked("after"))
    return view("verdicts", found=found, filters=filters, agents=await agent_names(visit))


async def deliveries(visit: Visit) -> View:
    status, after = visit.asked("status") or "failed", visit.asked("after")
    found = await visit.ask(DeliveryList, "GET /v1/deliveries", status=status, after=after)
    return view("deliveries", found=found, status=status)


async def resend(visit: Visit) -> Response:
    await visit.respond("POST /v1/deliveries/{id}/resend", id=visit.path("id"))
    return go_to("deliveries", done="resent")


async def resend_all(visit: Visit) -> Response:
    await visit.respond("POST /v1/deliveries/resend")
    return go_to("deliveries", done="resent")


PAGES = [
    Page("GET", "/schedules", schedules),
    Page("GET", "/schedules/{name}", schedule),
    Page("POST", "/schedules/{name}/pause", partial(switch, "pause"), schedule),
    Page("POST", "/schedules/{name}/resume", partial(switch, "resume"), schedule),
    Page("POST", "/schedules/{name}/delete", delete, schedule),
    Page("GET", "/verdicts", verdicts),
    Page("GET", "/deliveries", deliveries),
    Page("POST", "/deliveries/resend", resend_all, deliveries),
    Page("POST", "/deliveries/{id}/resend", resend, deliveries),
]
