"""Dealing with a schedule's next time. Every step may be repeated, by this leader or another.

A firing is a task whose source and id come from the schedule and the time. So the journal's fence,
and nothing here, is what keeps a time from firing twice.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import NotFound, TailraceError, Unavailable
from tailrace.ports import Fenced
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import Caller
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.schedule_rights import Lapsed
from tailrace_gateway.schedule_store import Row
from tailrace_schemas import names
from tailrace_schemas.cloudevent import Incoming
from tailrace_schemas.errors import Invalid
from tailrace_schemas.facts import RunResult
from tailrace_schemas.schedules import Firing
from tailrace_schemas.task import TASK_REQUESTED


@dataclass(frozen=True, slots=True)
class Behind:
    """Nothing can be done until this run ends."""

    run: str


class DueTime:
    def __init__(self, gateway: Gateway, row: Row, time: datetime) -> None:
        self._gateway = gateway
        self._store = gateway.schedules.store
        self._journal = JetStreamJournal(gateway.bus)
        self._row = row
        self._time = time
        self._following = row.timetable.after(time)
        self._source = f"/schedules/{row.id}"
        self._task_id = f"{row.name}@{time.isoformat().replace('+00:00', 'Z')}"
        self._run = names.run_id(row.tenant, self._source, self._task_id)

    async def deal_with(self) -> Behind | None:
        """Move the schedule on, unless it must wait. Raises Unavailable if it is to try again."""
        row = self._row
        try:
            outcome = await self._decide()
        except Lapsed as lapse:
            await self._store.record(row, self._refused(lapse))
            await self._store.explain(row, lapse.message, stop=True)
            return None
        except (Unavailable, Fenced) as error:
            await self._store.explain(row, str(error))
            raise
        except (TailraceError, Invalid) as refusal:
            outcome = self._refused(refusal)
        if isinstance(outcome, Behind):
            return outcome
        await self._store.record(row, outcome)
        await self._store.advance(row, self._following, SYSTEM_CLOCK.now())
        return None

    async def _decide(self) -> Firing | Behind:
        row, time, roster = self._row, self._time, self._gateway.roster
        started = Firing(time, "started", run_id=self._run)
        if await self._journal.last(row.tenant, self._run):  # By a leader that then died.
            return started
        if row.tenant not in roster.known:
            raise Lapsed("Its tenant was removed.")
        kept = row.timetable.first_kept(time, SYSTEM_CLOCK.now(), row.missed, row.grace)
        if kept != time:
            # Stored before the kept time fires, so that after a crash the check above finds it.
            missed, self._following = self._missed(kept), kept
            return missed
        if row.tenant not in roster:
            return Firing(time, "skipped", "The tenant was disabled.")
        caller = await self._gateway.schedules.makers.acting(row.tenant, row.user_id, row.made_by)
        if row.overlap != "allow" and (live := await self._live_run()):
            if row.overlap == "skip":
                return Firing(time, "skipped", f"{live} had not ended.")
            if row.overlap == "wait":
                await self._store.explain(row, f"Waiting for {live} to end.")
                return Behind(live)
            await self._cancel(caller, live)
        task = Incoming(
            self._task_id, self._source, TASK_REQUESTED, msgspec.json.decode(row.task), None
        )
        await self._gateway.intake.accept(caller, task, len(row.task), asked_at=time)
        return started

    async def _live_run(self) -> str | None:
        run = self._row.last_run
        last = await self._journal.last(self._row.tenant, run) if run else None
        return run if last and not isinstance(last.events[-1].data, RunResult) else None

    async def _cancel(self, caller: Caller, run: str) -> None:
        caller.require("runs:submit", "runs:cancel")
        with suppress(NotFound):
            await self._gateway.control.cancel(caller.tenant, run, f"the schedule {self._row.name}")

    def _missed(self, kept: datetime | None) -> Firing:
        row = self._row
        others = kept is not None and self._following != kept
        which = f"This and every time before {kept:%F %T} UTC" if others else "It"
        reason = f"{which} could not start within {row.grace:g} s. {row.reason}"
        return Firing(self._time, "missed", reason.strip())

    def _refused(self, refusal: TailraceError | Invalid) -> Firing:
        error = refusal.info
        # Postgres cannot store a NUL, and a refusal may quote a key of the input.
        reason = without_secrets(error.message).replace("\0", "\\0")
        return Firing(self._time, "refused", reason, error.code)
