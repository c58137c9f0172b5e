"""Listing and deciding approvals. A decision is a fenced append, so it needs no runner."""

import asyncio
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Forged
from tailrace.door import screen
from tailrace.engine.approvals import as_time_passes, decided
from tailrace.engine.state import RunState
from tailrace.errors import AccessDenied, InvalidInput, NotFound
from tailrace.ports import Entry, Guardrail
from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.amending import amend
from tailrace_gateway.catalogue import misfits
from tailrace_gateway.identity import Caller
from tailrace_gateway.listing import After, Conditions, Limit, page_of
from tailrace_gateway.rooms.seats import DECIDED_IN, RoomSeats
from tailrace_schemas import scopes
from tailrace_schemas.approvals import DECIDE, Approval, ApprovalList, Decision, run_of
from tailrace_schemas.facts import RunAccepted
from tailrace_schemas.task import Label

READ = "approvals:read"
ANSWER = "approvals:answer"
"""Lets a user, or a product that speaks for its users, decide what is put to the run's user."""


class ApprovalFilter(Struct, forbid_unknown_fields=True):
    agent: Label | None = None
    user: Label | None = None
    run: Annotated[Label | None, Meta(description="Of this run, or of any below it.")] = None
    room: Annotated[Label | None, Meta(description="Of this room's runs.")] = None
    limit: Limit = 100
    after: After = None


def may_decide(caller: Caller, approval: Approval, now: datetime) -> bool:
    permitting = [approval.scope]
    if approval.by_user and caller.person in (None, approval.user):
        permitting.append(ANSWER)
    if approval.escalate_to and approval.escalate_at and now >= approval.escalate_at:
        permitting.append(approval.escalate_to)
    return any(scopes.covers(caller.scopes, scope) for scope in permitting)


class Approvals:
    def __init__(self, bus: Bus, pool: Pool, guardrail: Guardrail, seats: RoomSeats) -> None:
        self._seats = seats
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)
        self._guardrail = guardrail

    async def pending(self, caller: Caller, wanted: ApprovalFilter) -> ApprovalList:
        """Those of the oldest runs first."""
        caller.require(READ)
        user = caller.user_meant(wanted.user)
        where = Conditions(tenant=caller.tenant, agent=wanted.agent, room=wanted.room)
        if caller.user is not None:
            where.require(f"(user_id = {{}} OR room IN ({DECIDED_IN}))", user, user)
        elif user is not None:
            where.require("user_id = {}", user)
        where.require("stage = 'asking'")
        if wanted.run is not None:
            where.require("(id = {} OR root = {})", wanted.run, wanted.run)
        with reachable():
            rows, more = await page_of(
                self._pool, "id, accepted_at", where, wanted.limit, wanted.after, newest_first=False
            )
        found = await asyncio.gather(*(self.pending_in(caller.tenant, row["id"]) for row in rows))
        return ApprovalList(list(filter(None, found)), more)

    async def get(self, caller: Caller, id: str) -> Approval:
        caller.require(READ)
        return _latest(await self._entries(caller, id), id)

    async def decide(self, caller: Caller, id: str, decision: Decision) -> Approval:
        """Saying the same again is harmless; anything else after a decision is a conflict."""
        entries = await self._entries(caller, id)
        asked, accepted = _latest(entries, id), entries[0].events[0]
        person, room = caller.user_meant(decision.user), _room_of(entries)
        if not (
            may_decide(caller, asked, SYSTEM_CLOCK.now())
            or await self._is_seated(caller, asked, room)
        ):
            raise AccessDenied(f"This credential lacks the scope {asked.scope}.")
        by = caller.name if caller.person or not person else f"{person} ({caller.principal})"
        state = Recorder.over(self._journal, entries).state
        decision = await self._screened(state, asked, decision)
        closed = asked

        async def act(recorder: Recorder, _: datetime) -> None:
            nonlocal closed
            pending = recorder.state.asking
            if pending is None or pending.id != id:
                pending = _latest(await self._entries(caller, id), id)
            closed = decided(pending, decision, by, SYSTEM_CLOCK.now())
            if closed is not pending:
                recorder.record(closed)

        await amend(self._bus, caller.tenant, accepted.run, act, just_read=entries)
        return closed

    async def pass_time(self, tenant: str, run: str) -> None:
        """Remind, escalate or close, if that is due."""

        async def act(recorder: Recorder, _: datetime) -> None:
            state, now = recorder.state, SYSTEM_CLOCK.now()
            while state.asking and (changed := as_time_passes(state.asking, now)):
                recorder.record(changed)

        await amend(self._bus, tenant, run, act)

    async def pending_in(self, tenant: str, run: str) -> Approval | None:
        try:
            last = await self._journal.last(tenant, run)
        except (Forged, ValueError, KeyError):
            return None  # One runner's forgery must not hide the others.
        fact = last and last.events[-1].data
        is_pending = isinstance(fact, Approval) and fact.status == "pending"
        return fact if isinstance(fact, Approval) and is_pending and is_of(fact, run) else None

    async def _entries(self, caller: Caller, id: str) -> list[Entry]:
        run = run_of(id)
        entries = await self._journal.read(caller.tenant, run) if run else []
        if entries and caller.may_see(entries[0].events[0].user):
            return entries
        room, user = _room_of(entries) if entries else None, caller.user
        if room and user and await self._seats.sees_approvals(caller.tenant, room, user):
            return entries
        raise _no_such(id)

    async def _is_seated(self, caller: Caller, asked: Approval, room: str | None) -> bool:
        """A seat stands in for the common scope, and never for one that the approval names."""
        if room is None or caller.user is None or asked.scope != DECIDE:
            return False
        is_able = scopes.covers(caller.scopes, ANSWER)
        return is_able and await self._seats.decides(caller.tenant, room, caller.user)

    async def _screened(self, state: RunState, asked: Approval, decision: Decision) -> Decision:
        """What a person writes goes into the journal and on to a model, as a task's input does."""
        about = self._guardrail, state.tenant, state.agent
        answer, _ = await screen(*about, "input", decision.answer or None)
        reason, _ = await screen(*about, "input", decision.reason or None)
        if decision.arguments is not None:
            spec = next((tool for tool in state.started.tools if tool.name == asked.tool), None)
            if spec and (problems := misfits(spec.parameters, decision.arguments, "arguments")):
                raise InvalidInput(f"The arguments do not fit {asked.tool}: {problems}")
            kept, verdict = await screen(*about, "context", decision.arguments)
            if msgspec.json.encode(kept) != msgspec.json.encode(decision.arguments):
                raise InvalidInput(
                    f"The arguments cannot hold this: {', '.join(verdict.findings)}."
                )
        return structs.replace(decision, answer=answer, reason=reason or "")


def is_of(approval: Approval, run: str) -> bool:
    """False for one in a past that was copied, and for one that a runner made up."""
    return approval.run_id == run == run_of(approval.id)


def _room_of(entries: list[Entry]) -> str | None:
    accepted = entries[0].events[0].data
    return accepted.room.id if isinstance(accepted, RunAccepted) and accepted.room else None


def _latest(entries: list[Entry], id: str) -> Approval:
    for entry in reversed(entries):
        for event in reversed(entry.events):
            if isinstance(event.data, Approval) and event.data.id == id:
                return event.data
    raise _no_such(id)


def _no_such(id: str) -> NotFound:
    return NotFound(f"There is no approval {id[:64]!r}.")
