"""HTTP: schedules."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from tailrace_gateway.routing import Call, Route
from tailrace_gateway.schedules import READ, WRITE, ScheduleFilter
from tailrace_schemas.schedules import NewSchedule, Schedule, ScheduleList
from tailrace_schemas.task import Label


class ScheduleOwner(Struct, forbid_unknown_fields=True):
    user: Annotated[Label | None, Meta(description="Its task's user, if it has one.")] = None


async def put_schedule(call: Call) -> Schedule:
    """Make or replace a schedule. Its runs have the rights of this credential."""
    return _noted(call, await call.gateway.schedules.put(call.caller, call.path("name"), call.body))


async def list_schedules(call: Call) -> ScheduleList:
    """Schedules by name, each with its next time and its last firing."""
    return await call.gateway.schedules.page(call.caller, call.query)


async def get_schedule(call: Call) -> Schedule:
    """A schedule, its next times, and what came of its last ones."""
    return await call.gateway.schedules.get(call.caller, call.path("name"), call.query.user)


async def pause_schedule(call: Call) -> Schedule:
    """Fire nothing until it is resumed. Its runs go on."""
    schedules = call.gateway.schedules
    return _noted(call, await schedules.pause(call.caller, call.path("name"), call.query.user))


async def resume_schedule(call: Call) -> Schedule:
    """Go on from now. One whose maker's credential has ended passes to this credential."""
    schedules = call.gateway.schedules
    return _noted(call, await schedules.resume(call.caller, call.path("name"), call.query.user))


async def delete_schedule(call: Call) -> None:
    """Remove a schedule and its history. Its runs go on."""
    schedules = call.gateway.schedules
    call.noted["schedule"] = await schedules.delete(call.caller, call.path("name"), call.query.user)


def _noted(call: Call, schedule: Schedule) -> Schedule:
    call.noted |= {"schedule": schedule.id, "agent": schedule.agent}
    if schedule.user is not None:
        call.noted["user"] = schedule.user
    return schedule


_ONE = "/v1/schedules/{name}"
# A user may have chosen the name, so the audit log gets the id in its place.
_write = partial(Route, scope=WRITE, users=True, private_path=True)

ROUTES = [
    Route(
        "GET",
        "/v1/schedules",
        list_schedules,
        ScheduleList,
        query=ScheduleFilter,
        scope=READ,
        users=True,
    ),
    Route("GET", _ONE, get_schedule, Schedule, query=ScheduleOwner, scope=READ, users=True),
    _write("PUT", _ONE, put_schedule, Schedule, body=NewSchedule),
    _write("POST", f"{_ONE}/pause", pause_schedule, Schedule, query=ScheduleOwner),
    _write("POST", f"{_ONE}/resume", resume_schedule, Schedule, query=ScheduleOwner),
    _write("DELETE", _ONE, delete_schedule, status=204, query=ScheduleOwner),
]
