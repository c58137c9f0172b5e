"""A tenant's schedules."""

import math
from datetime import datetime, timedelta
from types import NoneType
from typing import TYPE_CHECKING, Any, Unpack

import msgspec

from tailrace.client.answers import decode
from tailrace.client.base import BaseClient
from tailrace.client.task import TaskOptions, encode, encode_task
from tailrace.client.transport import Patience, Transport
from tailrace.errors import RequestError
from tailrace_schemas.schedules import (
    DEFAULT_GRACE_SECONDS,
    SCHEDULE_NAME,
    Missed,
    NewSchedule,
    Overlap,
    Schedule,
    ScheduleList,
)

if TYPE_CHECKING:
    from tailrace.agent import Agent


class Schedules:
    """`client.schedules`. Each user has names of their own, so give the `user` of the task."""

    def __init__(self, client: BaseClient, transport: Transport) -> None:
        self._client = client
        self._transport = transport

    async def put(
        self,
        name: str,
        agent: "Agent[Any, Any] | str",
        input: object,
        *,
        cron: str | None = None,
        at: datetime | None = None,
        delay: timedelta | float | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "skip",
        missed: Missed = "latest",
        grace: timedelta | float = DEFAULT_GRACE_SECONDS,
        **options: Unpack[TaskOptions],
    ) -> Schedule:
        """Make or replace a schedule, with one of `cron`, `at` and `delay`.

        It takes a task's options, but for `id`, `source` and `traceparent`.
        """
        if own := options.keys() & {"id", "source", "traceparent"}:
            raise TypeError(f"Each firing has its own {', '.join(sorted(own))}")
        task = decode(encode_task(agent, input, name, options), _Event).data
        seconds = None if delay is None else _seconds(delay)
        wanted = NewSchedule(task, cron, at, seconds, timezone, overlap, missed, _seconds(grace))
        answer = await self._transport.fetch(
            "PUT",
            _path(name),
            body=encode(wanted),
            patience=Patience(self._client.retry_for),
            repeatable=delay is None,  # A delay would start again, and may have fired meanwhile.
        )
        return decode(answer, Schedule)

    async def get(self, name: str, *, user: str | None = None) -> Schedule:
        """With its next times, and what came of its last ones."""
        return await self._client.request("GET", _path(name), Schedule, query={"user": user})

    async def list(
        self,
        *,
        user: str | None = None,
        agent: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> ScheduleList:
        """One page, by name. Pass its `next` as `after` for the following one."""
        query = {"user": user, "agent": agent, "limit": limit, "after": after}
        return await self._client.request("GET", "/v1/schedules", ScheduleList, query=query)

    async def pause(self, name: str, *, user: str | None = None) -> Schedule:
        return await self._post(f"{_path(name)}/pause", user)

    async def resume(self, name: str, *, user: str | None = None) -> Schedule:
        """Go on from now. A stopped schedule passes to this client's credential."""
        return await self._post(f"{_path(name)}/resume", user)

    async def delete(self, name: str, *, user: str | None = None) -> None:
        await self._client.request("DELETE", _path(name), NoneType, query={"user": user})

    async def _post(self, path: str, user: str | None) -> Schedule:
        query = {"user": user}
        return await self._client.request("POST", path, Schedule, query=query, repeatable=True)


class _Event(msgspec.Struct):
    data: msgspec.Raw


def _seconds(span: timedelta | float) -> float:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if not math.isfinite(seconds):  # JSON would turn it into null.
        raise RequestError(f"{seconds} is not a number of seconds.")
    return seconds


def _path(name: str) -> str:
    if not SCHEDULE_NAME.fullmatch(name):
        raise RequestError("A schedule's name is 1 to 64 letters, digits, - or _.")
    return f"/v1/schedules/{name}"
