"""Making, reading and changing schedules. Every check is made here, whichever door asks."""

import secrets
from datetime import datetime, timedelta
from itertools import islice
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from tailrace.door import screen
from tailrace.errors import Conflict, InvalidInput, NotFound, RequestError
from tailrace.ports import Guardrail
from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.authentication import Identities
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.erasures import Erasures
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import permitted
from tailrace_gateway.listing import After, Conditions, Limit
from tailrace_gateway.roster import Roster
from tailrace_gateway.schedule_rights import Lapsed, Makers
from tailrace_gateway.schedule_store import FIRINGS_KEPT, Edit, Row, ScheduleStore
from tailrace_gateway.timetable import Timetable
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.schedules import (
    MAX_SCHEDULE_BYTES,
    SCHEDULE_NAME,
    Firing,
    NewSchedule,
    Overlap,
    Schedule,
    ScheduleList,
    ScheduleState,
    ScheduleSummary,
)
from tailrace_schemas.task import Label, Task, task_from

READ, WRITE = "schedules:read", "schedules:write"

_NEXT_TIMES = 5
_encode = msgspec.json.encode


class ScheduleFilter(Struct, forbid_unknown_fields=True):
    user: Annotated[Label | None, Meta(description="Only this user's.")] = None
    agent: Label | None = None
    limit: Limit = 50
    after: After = None


class Schedules:
    """A schedule is found by its tenant, its task's user and its name."""

    def __init__(
        self,
        pool: Pool,
        roster: Roster,
        identities: Identities,
        catalogue: Catalogue,
        guardrail: Guardrail,
        erasures: Erasures,
    ) -> None:
        self.store = ScheduleStore(pool)
        self.makers = Makers(pool, identities)
        self._roster = roster
        self._catalogue = catalogue
        self._guardrail = guardrail
        self._erasures = erasures

    async def put(self, caller: Caller, name: str, wanted: NewSchedule) -> Schedule:
        """Make or replace it, with the caller's rights. It keeps its history, and any pause."""
        caller.require(WRITE)
        if not SCHEDULE_NAME.fullmatch(name):
            raise RequestError("A schedule's name is 1 to 64 letters, digits, - or _.")
        task = _permitted(caller, task_from(wanted.task), wanted.overlap)
        tenant, user, now = caller.tenant, task.user or "", SYSTEM_CLOCK.now()
        times = Timetable.of(wanted, now)
        task, redacted = await self._vetted(tenant, task)
        with reachable():
            row = Row(
                id=f"sch_{secrets.token_hex(12)}",
                tenant=tenant,
                user_id=user,
                name=name,
                agent=task.agent,
                task=_encode(task),
                redacted=redacted,
                cron=times.cron,
                at=times.at,
                timezone=times.timezone,
                overlap=wanted.overlap,
                missed=wanted.missed,
                grace=wanted.grace,
                maker=_encode(await self.makers.of(caller)),
                created_at=now,
                next_at=times.at or times.after(now),
            )
            async with self.store.editing(tenant, user, name) as edit:
                await self._erasures.require_none(tenant, user)
                row = _in_place_of(edit.old, row, now)
                if row.next_at and not (edit.old and edit.old.next_at):
                    await self._require_room(edit, tenant, user)
                row = await edit.save(row)
            return await self._described(row)

    async def get(self, caller: Caller, name: str, user: str | None = None) -> Schedule:
        caller.require(READ)
        with reachable():
            row = await self.store.named(*_key(caller, name, user))
            return await self._described(_found(row, name))

    async def page(self, caller: Caller, wanted: ScheduleFilter) -> ScheduleList:
        caller.require(READ)
        user = caller.user_meant(wanted.user)
        where = Conditions(tenant=caller.tenant, user_id=user, agent=wanted.agent)
        if wanted.after is not None:
            name, _, last = wanted.after.partition(".")
            if not last:
                raise RequestError("`after` is not the `next` of an earlier page.")
            where.require("(name, id) > ({}, {})", name, last)
        with reachable():
            found = await self.store.page(where, wanted.limit + 1)
            rows = found[: wanted.limit]
            firings = await self.store.firings([row.id for row in rows], 1)
        return ScheduleList(
            [await self._summary(row, firings[row.id], 1) for row in rows],
            f"{rows[-1].name}.{rows[-1].id}" if len(found) > len(rows) else None,
        )

    async def pause(self, caller: Caller, name: str, user: str | None = None) -> Schedule:
        caller.require(WRITE)
        with reachable():
            async with self.store.editing(*_key(caller, name, user)) as edit:
                row = await edit.save(structs.replace(_unfinished(edit.old, name), paused=True))
            return await self._described(row)

    async def resume(self, caller: Caller, name: str, user: str | None = None) -> Schedule:
        """Go on from now. A stopped one passes to the caller, with the scopes that both hold."""
        caller.require(WRITE)
        key = _key(caller, name, user)
        with reachable():
            # Before the row is locked, since these may need connections of their own.
            seen = _unfinished(await self.store.named(*key), name)
            heir = await self.makers.of(caller) if await self._why_stopped(seen) else None
            async with self.store.editing(*key) as edit:
                row = _unfinished(edit.old, name)
                _permitted(caller, msgspec.json.decode(row.task, type=Task), row.overlap)
                is_inherited = heir is not None and row.maker == seen.maker
                if row.paused or is_inherited:
                    next_at = row.at or row.timetable.after(SYSTEM_CLOCK.now())
                    row = structs.replace(row, paused=False, next_at=next_at)
                if heir is not None and is_inherited:
                    maker = structs.replace(heir, scopes=caller.shared(row.made_by.scopes))
                    row = structs.replace(row, maker=_encode(maker), stopped=False, reason="")
                row = await edit.save(row)
            return await self._described(row)

    async def delete(self, caller: Caller, name: str, user: str | None = None) -> str:
        """Return its id. Runs that it has started go on."""
        caller.require(WRITE)
        with reachable():
            return _found(await self.store.delete(*_key(caller, name, user)), name)

    async def _vetted(self, tenant: str, task: Task) -> tuple[Task, tuple[str, ...]]:
        """The task as it may be stored. Whatever intake would refuse today is refused now."""
        if (size := len(_encode(task))) > MAX_SCHEDULE_BYTES:
            raise RequestError(
                f"The task is {size:,} bytes, and a schedule's limit is {MAX_SCHEDULE_BYTES:,}.",
                code=ErrorCode.TOO_LARGE,
            )
        agent = await self._catalogue.find(tenant, task.agent)
        agent.require_fit(task.input)
        self._catalogue.require_models(task.models)
        given, on_input = await screen(self._guardrail, tenant, task.agent, "input", task.input)
        context, on_context = await screen(
            self._guardrail, tenant, task.agent, "context", task.context
        )
        try:
            agent.require_fit(given)
        except InvalidInput as misfit:
            raise InvalidInput(f"Once its secrets are redacted: {misfit.message}") from None
        findings = tuple(dict.fromkeys(on_input.findings + on_context.findings))
        return structs.replace(task, input=given, context=context), findings

    async def _require_room(self, edit: Edit, tenant: str, user: str) -> None:
        limits = self._roster[tenant]
        of_tenant, of_user = await edit.count_open(tenant, user)
        if of_tenant >= limits.max_schedules:
            raise Conflict(f"The tenant has {of_tenant:,} schedules, its max_schedules.")
        if user and of_user >= limits.max_user_schedules:
            raise Conflict(f"The user has {of_user:,} schedules, the tenant's max_user_schedules.")

    async def _why_stopped(self, row: Row) -> str:
        """A revocation shows at once, though the leader stores it only at the next time."""
        if row.stopped:
            return row.reason
        if row.tenant in self._roster:
            try:
                await self.makers.acting(row.tenant, row.user_id, row.made_by)
            except Lapsed as lapse:
                return lapse.message
        return ""

    async def _summary(self, row: Row, firings: list[Firing], times: int) -> ScheduleSummary:
        state: ScheduleState
        if row.next_at is None:
            state, reason = "finished", ""
        elif reason := await self._why_stopped(row):
            state = "stopped"
        else:
            state, reason = ("paused", "") if row.paused else ("active", row.reason)
        coming = row.timetable.starting(row.next_at if state == "active" else None)
        return ScheduleSummary(
            id=row.id,
            name=row.name,
            user=row.user_id or None,
            agent=row.agent,
            cron=row.cron,
            at=row.at,
            timezone=row.timezone,
            state=state,
            reason=reason,
            next_times=list(islice(coming, times)),
            firings=firings,
        )

    async def _described(self, row: Row) -> Schedule:
        firings = (await self.store.firings([row.id], FIRINGS_KEPT))[row.id]
        return Schedule(
            **structs.asdict(await self._summary(row, firings, _NEXT_TIMES)),
            task=msgspec.json.decode(row.task, type=Task),
            redacted=row.redacted,
            overlap=row.overlap,
            missed=row.missed,
            grace=row.grace,
            principal=row.made_by.principal,
            created_at=row.created_at,
        )


def _permitted(caller: Caller, task: Task, overlap: Overlap) -> Task:
    if overlap == "cancel":
        caller.require("runs:cancel")
    return permitted(caller, task)


def _in_place_of(old: Row | None, new: Row, now: datetime) -> Row:
    kept: dict[str, Any] = {}
    if old is not None:
        names = ["id", "created_at", "revision", "paused", "last_run"]
        # So that putting it again neither loses a time that is due, nor repeats one.
        if old.timetable == new.timetable and not (old.stopped and old.cron):
            names += ["next_at", "finished_at"]
        kept = {name: getattr(old, name) for name in names}
    if "next_at" not in kept and new.at and now - new.at > timedelta(seconds=new.grace):
        raise RequestError(f"at is in the past: {new.at:%F %T} UTC, and it is now {now:%F %T}.")
    return structs.replace(new, **kept)


def _key(caller: Caller, name: str, user: str | None) -> tuple[str, str, str]:
    key = caller.tenant, caller.user_meant(user) or "", name
    return _found(key if SCHEDULE_NAME.fullmatch(name) else None, name)


def _found[Thing](thing: Thing | None, name: str) -> Thing:
    if thing is None:
        raise NotFound(f"There is no schedule {name[:64]!r}. If its task has a user, say which.")
    return thing


def _unfinished(row: Row | None, name: str) -> Row:
    if (row := _found(row, name)).next_at is None:
        raise Conflict(f"The schedule {name} has finished.")
    return row
