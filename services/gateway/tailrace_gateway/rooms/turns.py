"""Moving one room on: ending turns, and beginning the next. Every step may be repeated.

A turn is stored before its run is accepted, and that run's id comes from it. So after a crash the
journal's fence, and nothing here, keeps a message from beginning two runs.
"""

import logging
import secrets
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace

import msgspec
from msgspec import Struct

from tailrace.bus.journal import JetStreamJournal, MissingRecord
from tailrace.bus.objects import MissingPayload
from tailrace.bus.remote import RemoteGuardrail
from tailrace.door import screen
from tailrace.engine.fold import replay
from tailrace.errors import GuardBlocked, NotFound, TailraceError, Unavailable
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.intake import AsTurn
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.rooms.outcomes import Handoff, Outcome, outcome_in
from tailrace_gateway.rooms.record import STEERS, Locked, Mandate, Recast, RoomRow, storable
from tailrace_gateway.rooms.seats import SPEAKING
from tailrace_schemas import facts, names
from tailrace_schemas.cloudevent import Incoming
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.rooms import RoomTurn
from tailrace_schemas.task import TASK_REQUESTED, Task

log = logging.getLogger("tailrace.gateway")

_TURN_COLUMNS = "agent, seq, user_id, mandate, handoffs, run, task_id, accepted, stopped"
_TURNS = f"SELECT {_TURN_COLUMNS} FROM room_requests WHERE room = $1 AND run IS NOT NULL"
_NEXT = """
SELECT DISTINCT ON (agent) agent, seq, user_id FROM room_requests
WHERE room = $1 AND agent NOT IN (SELECT agent FROM room_requests WHERE room = $1 AND run > '')
ORDER BY agent, seq
"""
_BEGIN = """
UPDATE room_requests SET run = $4, task_id = $5, began_seq = $6
WHERE (room, agent, seq) = ($1, $2, $3)
"""
_OPENER = "SELECT text, agent, rights, time, run FROM room_entries WHERE room = $1 AND seq = $2"
_BARRED = "SELECT call FROM room_writes WHERE room = $1 AND seq = 0 AND user_id = $2"
_ANSWERED = f"""
DELETE FROM room_requests next USING room_requests turn
WHERE turn.run = $1 AND (next.run = $1 OR (next.seq <= $2 AND {STEERS}))
RETURNING next.seq
"""
_WROTE = "INSERT INTO room_writes SELECT $1, $2, $3, unnest($4::text[])"
_ASKING = "SELECT id FROM runs WHERE room = $1 AND stage = 'asking' AND $2 IN (id, root)"


class Turn(Struct):
    agent: str
    seq: int
    user_id: str
    mandate: bytes
    handoffs: int
    run: str
    task_id: str
    accepted: bool
    stopped: bool

    @property
    def granted(self) -> Mandate:
        return msgspec.json.decode(self.mandate, type=Mandate)


class Turns:
    def __init__(self, gateway: Gateway, tenant: str, room: str) -> None:
        self._gateway = gateway
        self._record = gateway.rooms.record
        self._journal = JetStreamJournal(gateway.bus)
        self._tenant = tenant
        self._id = room
        self._source = f"/rooms/{room}"
        self._being_erased: set[str] = set()

    async def advance(self) -> None:
        """Raises Unavailable if it is to be tried again."""
        has_ended = True
        while has_ended:
            async with self._locked() as locked:
                await self._open_next(locked)
                turns = [Turn(*row) for row in await locked.db.fetch(_TURNS, self._id)]
                lapsed = {turn.run for turn in turns if await _has_lapsed(locked, turn)}
                self._being_erased = await locked.being_erased()
            has_ended, outage = False, None
            for turn in turns:
                try:
                    if outcome := await self._follow(locked.room, turn, turn.run in lapsed):
                        has_ended |= await self._close(turn, outcome)
                except Unavailable as error:  # One agent's full queue must not hold up the others.
                    outage = error
            if outage and not has_ended:
                raise outage

    def _locked(self) -> AbstractAsyncContextManager[Locked]:
        return self._record.locked(self._tenant, self._id)

    async def _open_next(self, locked: Locked) -> None:
        if await locked.is_erasing():
            return
        for agent, seq, user in await locked.db.fetch(_NEXT, self._id):
            task = secrets.token_hex(16)
            run = names.run_id(self._tenant, self._source, task)
            began = await locked.add("started", user_id=user, agent=agent, run=run, answers=[seq])
            await locked.db.execute(_BEGIN, self._id, agent, seq, run, task, began.seq)

    async def _follow(self, room: RoomRow, turn: Turn, has_lapsed: bool) -> Outcome | None:
        """How the turn has ended, if it has."""
        try:
            if (last := await self._journal.last(self._tenant, turn.run)) is None:
                if has_lapsed or turn.accepted:  # Then its journal has been removed.
                    return Outcome(error=ErrorCode.CANCELLED)
                return await self._begin(room, turn)
            if isinstance(last.events[-1].data, facts.RunResult):
                return outcome_in(await self._journal.read(self._tenant, turn.run))
            if has_lapsed:
                with suppress(NotFound):
                    cancel = self._gateway.control.cancel
                    undo = turn.user_id not in self._being_erased  # That waits for no runner.
                    await cancel(self._tenant, turn.run, "its room", undo=undo)
            else:
                await self._announce_approvals(turn)
        except Exception as error:
            is_lacking = isinstance(error, MissingRecord | MissingPayload)
            if isinstance(error, Unavailable) and not is_lacking:
                raise
            log.warning("%s goes on without %s, which is damaged: %r", self._id, turn.run, error)
            return Outcome(error=ErrorCode.INTERNAL)
        return None

    async def _begin(self, room: RoomRow, turn: Turn) -> Outcome | None:
        """A refusal ends the turn."""
        gateway, mandate = self._gateway, turn.granted
        opener = await self._record.fetch(_OPENER, self._id, turn.seq)
        if not opener:
            return Outcome(error=ErrorCode.CANCELLED)
        [(text, handed_by, rights, asked_at, handed_in)] = opener
        if handed_in and (past := await self._journal.read(self._tenant, handed_in)):
            asked_at = replay(past[0].events).asked_at  # A hand-off carries that turn's work on.
        task = Task(turn.agent, text, turn.user_id, budget=mandate.budget, untrusted=rights is None)
        event = Incoming(
            turn.task_id, self._source, TASK_REQUESTED, msgspec.to_builtins(task), None
        )
        place = RoomTurn(self._id, _may_hand_to(room, turn), handed_by)
        try:
            caller = await gateway.schedules.makers.acting(room.tenant, turn.user_id, mandate.maker)
            in_room = AsTurn(place, await self._as_forked(room, turn))
            caller = replace(caller, agents=mandate.agents)
            await gateway.intake.accept(caller, event, len(text), in_room, asked_at=asked_at)
        except Unavailable:
            raise
        except (TailraceError, Invalid) as refusal:
            return Outcome(without_secrets(refusal.info.message), refusal.info.code)
        accepted = "UPDATE room_requests SET accepted = true WHERE run = $1"
        await self._record.fetch(accepted, turn.run)
        return None

    async def _as_forked(self, room: RoomRow, turn: Turn) -> facts.RunForked | None:
        if room.origin is None:
            return None
        recast = room.recasts.get(turn.agent, Recast())
        barred = await self._record.fetch(_BARRED, room.id, turn.user_id)
        writes = tuple(facts.EarlierWrite(call, "") for (call,) in barred)
        return facts.RunForked(1, room.id, None, recast.model, recast.instructions, writes)

    async def _announce_approvals(self, turn: Turn) -> None:
        for (run,) in await self._record.fetch(_ASKING, self._id, turn.run):
            if asked := await self._gateway.approvals.pending_in(self._tenant, run):
                async with self._locked() as locked:
                    if not (locked.room.deleted or await locked.entry_under(asked.id)):
                        about = {"user_id": turn.user_id, "agent": turn.agent, "run": turn.run}
                        await locked.add("waiting", **about, approval=asked.id, key=asked.id)

    async def _close(self, turn: Turn, outcome: Outcome) -> bool:
        """False if it must wait for an erasure, which may yet take something out of it."""
        handoff = outcome.handoff and await self._screened(turn, outcome.handoff)
        async with self._locked() as locked:
            erased = await locked.being_erased()
            if (erased or self._being_erased) and turn.user_id not in erased:
                return not erased  # If that has just ended, the run is read again.
            read_to = min(outcome.read_to, locked.room.last_seq)  # A runner wrote it.
            answered = await locked.db.fetch(_ANSWERED, turn.run, read_to)
            if not answered or locked.room.deleted:  # Another leader has closed it.
                return True
            if erased:
                outcome, handoff = Outcome(error=ErrorCode.CANCELLED, writes=outcome.writes), None
            rights = None if outcome.is_tainted else turn.granted.rights
            about = {"user_id": turn.user_id, "agent": turn.agent, "run": turn.run}
            ended = await locked.add(
                "failed" if outcome.error else "reply",
                **about,
                text=storable(outcome.text),
                answers=sorted(seq for (seq,) in answered),
                error=outcome.error,
                rights=rights,
            )
            await locked.db.execute(_WROTE, self._id, ended.seq, turn.user_id, outcome.writes)
            # Judged again, as a runner wrote it.
            if handoff and handoff.agent in _may_hand_to(locked.room, turn):
                text, to = storable(handoff.note), handoff.agent
                note = await locked.add("handoff", **about, text=text, to=[to], rights=rights)
                await locked.ask(to, note, turn.granted, steers=False, handoffs=turn.handoffs + 1)
        return True

    async def _screened(self, turn: Turn, handoff: Handoff) -> Handoff | None:
        """People read the note, so it passes the guards of an answer."""
        guardrail = RemoteGuardrail(self._gateway.bus)
        try:
            note, _ = await screen(guardrail, self._tenant, turn.agent, "output", handoff.note)
        except GuardBlocked:
            return None
        return Handoff(handoff.agent, note)


async def _has_lapsed(locked: Locked, turn: Turn) -> bool:
    is_seated = await locked.seat_of(turn.user_id) in SPEAKING
    is_wanted = is_seated and not turn.stopped and turn.agent in locked.room.agents
    return not is_wanted or turn.user_id in await locked.being_erased()


def _may_hand_to(room: RoomRow, turn: Turn) -> tuple[str, ...]:
    if turn.handoffs >= room.max_handoffs:
        return ()
    allowed = turn.granted.agents
    others = (agent for agent in room.agents if agent != turn.agent)
    return tuple(agent for agent in others if allowed is None or agent in allowed)
