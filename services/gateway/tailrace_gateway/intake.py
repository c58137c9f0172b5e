"""Accepting a task, whichever door it came by. Acceptance is the first append of its journal."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime

from msgspec import Struct, structs

from tailrace.bus.connection import INLINE_BYTES
from tailrace.bus.journal import JetStreamJournal
from tailrace.door import acceptance, screen
from tailrace.engine.state import RunState
from tailrace.errors import Conflict, GuardBlocked, TailraceError, Unavailable
from tailrace.ports import Fenced, Guardrail
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace.telemetry.place import at_the_door
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.erasures import Erased, Erasures
from tailrace_gateway.identity import Caller
from tailrace_gateway.refusals import without_secrets
from tailrace_schemas import names
from tailrace_schemas.cloudevent import Incoming, Salvaged, task_in
from tailrace_schemas.errors import ErrorInfo
from tailrace_schemas.facts import RunAccepted, RunForked
from tailrace_schemas.rooms import RoomTurn
from tailrace_schemas.task import Task
from tailrace_schemas.trace import traceparent_for

_PATIENCE_SECONDS = 10


class AsTurn(Struct, frozen=True):
    """Makes a task a turn in a room. No door takes this from outside."""

    turn: RoomTurn
    fork: RunForked | None


@asynccontextmanager
async def impatiently() -> AsyncIterator[None]:
    """A runner waits out an outage; the gateway has a caller to tell."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable("The journal is not taking writes. Sending this again is safe.") from None


def permitted(caller: Caller, task: Task) -> Task:
    caller.require("runs:submit")
    caller.require_agent(task.agent)
    if caller.user is None:
        return task
    if task.project is not None:  # What a project holds is shared with its other users.
        caller.require(f"projects:{task.project}")
    return structs.replace(task, user=caller.user_meant(task.user))


class Intake:
    def __init__(
        self,
        journal: JetStreamJournal,
        catalogue: Catalogue,
        guardrail: Guardrail,
        capacity: Capacity,
        erasures: Erasures,
    ) -> None:
        self._journal = journal
        self._catalogue = catalogue
        self._guardrail = guardrail
        self._capacity = capacity
        self._erasures = erasures

    async def accept(
        self,
        caller: Caller,
        event: Incoming,
        size: int,
        room: AsTurn | None = None,
        *,
        asked_at: datetime | None = None,
    ) -> str:
        """The id of the task's run, once that is durable. A repeated task gets its first run.

        A task that was stored before it came here needs `asked_at`, since a backup may hold it.
        """
        tenant, task = caller.tenant, permitted(caller, task_in(event))
        run = names.run_id(tenant, event.source, event.id)
        await self._erasures.require_none(tenant, task.user or "")
        # The fence finds a repeat for nothing, but only after it has used up allowance or storage.
        is_costly = size > INLINE_BYTES or self._capacity.is_metered(tenant)
        if is_costly and await self._is_repeat(tenant, run, event, task):
            return run
        try:
            with at_the_door(tenant, run, traceparent_for(run, event.traceparent)):
                await self._begin(caller, run, event, task, size, room, asked_at)
        except TailraceError as refusal:
            # What was accepted once stays accepted, even if it would be refused today.
            if await self._is_repeat(tenant, run, event, task):
                return run
            if isinstance(refusal, Fenced):
                raise Unavailable("The task's earlier run is being removed.") from None
            raise
        return run

    async def _is_repeat(self, tenant: str, run: str, event: Incoming, task: Task) -> bool:
        earlier = await self._journal.last(tenant, run)
        if earlier is None and await self._journal.tombstone(tenant, run):
            raise Erased("A task with this source and id was erased. Give a new task a new id.")
        if earlier is not None and earlier.events[0].user != (task.user or ""):
            raise Conflict(
                f"Another user's task has the source {event.source!r} and the id {event.id!r}. "
                "Give each task an id of its own."
            )
        return earlier is not None

    async def _begin(
        self,
        caller: Caller,
        run: str,
        event: Incoming,
        task: Task,
        size: int,
        room: AsTurn | None,
        asked_at: datetime | None,
    ) -> None:
        tenant = caller.tenant
        agent = await self._catalogue.find(tenant, task.agent)
        agent.require_fit(task.input)
        self._catalogue.require_models(task.models)
        await self._capacity.make_room(tenant, run, size)
        accepted = await acceptance(
            self._guardrail,
            tenant,
            task,
            agent.spec,
            task_id=event.id,
            task_source=event.source,
            pool=agent.pool,
            now=SYSTEM_CLOCK.now(),
        )
        traceparent = traceparent_for(run, event.traceparent)
        state = RunState(tenant, task.user or "", run, task.agent, traceparent, agent.spec.version)
        recorder = Recorder(self._journal, state)
        if room is not None:  # The model is told the user's name too, which a policy may hide.
            accepted = structs.replace(accepted, room=room.turn, masked=True)
        held = caller.scopes if task.scopes is None else caller.shared(task.scopes)
        recorder.record(
            structs.replace(accepted, principal=caller.principal, scopes=held, asked_at=asked_at)
        )
        if room is not None and room.fork is not None:
            recorder.record(room.fork)
        async with impatiently():
            await recorder.commit()

    async def refuse(self, tenant: str, run: str, task: Salvaged, error: ErrorInfo) -> None:
        """Give a sender who gets no reply a failed run. Its id leaves the task's own id free."""
        await self._erasures.require_none(tenant, task.user)
        if await self._journal.tombstone(tenant, names.run_id(tenant, task.source, task.task_id)):
            raise Erased("This task was erased.")
        # It joins no queue and uses no allowance, so that bad tasks delay no good one.
        await self._capacity.require_storage(tenant, run)
        agent = task.agent if self._catalogue.offers(tenant, task.agent) else names.NO_AGENT
        context = None
        with suppress(GuardBlocked):
            context, _ = await screen(self._guardrail, tenant, agent, "context", task.context)
        state = RunState(tenant, task.user, run, agent, traceparent_for(run, task.traceparent))
        recorder = Recorder(self._journal, state)
        recorder.record(
            RunAccepted(
                task_id=task.task_id, task_source=task.source, pool="", input=None, context=context
            )
        )
        recorder.end(error=ErrorInfo(error.code, without_secrets(error.message)))
        with suppress(Fenced):  # Refused on an earlier delivery.
            async with impatiently():
                await recorder.commit()
