"""What people and timers do to a run. Each is a fenced append, so it needs no runner to be up."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.work import Eviction
from tailrace.door import deadline_after, screen
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.endings import inheritance
from tailrace.engine.state import RunState
from tailrace.errors import Conflict
from tailrace.ports import Entry, Fenced, Guardrail
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import impatiently
from tailrace_gateway.watching import RunView, no_such_run, view_of
from tailrace_schemas import facts, names, subjects
from tailrace_schemas.api import Continuation, Resolution
from tailrace_schemas.errors import ErrorCode, ErrorInfo

type Act = Callable[[Recorder, datetime], None]
"""Records facts, or nothing, given the run and the time of its last event."""


class RunControl:
    def __init__(
        self, bus: Bus, guardrail: Guardrail, catalogue: Catalogue, capacity: Capacity
    ) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._guardrail = guardrail
        self._catalogue = catalogue
        self._capacity = capacity

    async def cancel(self, tenant: str, run: str, by: str) -> RunView:
        return await self._end(tenant, run, ErrorInfo(ErrorCode.CANCELLED, f"Cancelled by {by}."))

    async def fail(self, tenant: str, run: str, by: str) -> RunView:
        error = ErrorInfo(ErrorCode.FAILED_BY_OPERATOR, f"Failed by {by}.")
        return await self._end(tenant, run, error)

    async def expire(self, tenant: str, run: str) -> None:
        def act(recorder: Recorder, _: datetime) -> None:
            deadline = recorder.state.accepted.deadline
            if recorder.state.result is None and deadline and deadline <= SYSTEM_CLOCK.now():
                recorder.end(error=DEADLINE_PASSED)

        await self._change(tenant, run, act)

    async def release_if_stalled(self, tenant: str, run: str, grace: float) -> None:
        def act(recorder: Recorder, last_heard: datetime) -> None:
            claim, now = recorder.state.claim, SYSTEM_CLOCK.now()
            if claim and now - last_heard > timedelta(seconds=claim.step_seconds + grace):
                silent = f"{claim.runner} has written nothing since {last_heard:%H:%M:%S} UTC."
                recorder.record(facts.RunReleased("stalled", now, silent))

        await self._change(tenant, run, act)

    async def move(self, tenant: str, run: str, by: str) -> RunView:
        def act(recorder: Recorder, _: datetime) -> None:
            if recorder.state.result is not None or recorder.state.claim is not None:
                raise Conflict(f"{run} is running or has ended; only a waiting run can be moved.")
            recorder.record(facts.RunMoved(by))

        return await self._change(tenant, run, act)

    async def resolve(self, tenant: str, run: str, answer: Resolution, by: str) -> RunView:
        agent = (await self._read(tenant, run))[0].events[0].agent
        result, _ = await screen(self._guardrail, tenant, agent, "tool_result", answer.result)
        content = result if isinstance(result, str) else msgspec.json.encode(result).decode()

        def act(recorder: Recorder, _: datetime) -> None:
            state, call = recorder.state, recorder.state.unknown_call()
            if state.released is None or state.released.reason != "outcome_unknown":
                raise Conflict(f"{run} is not waiting for a person to resolve an outcome.")
            assert call is not None and call.intent is not None
            if answer.outcome == "fail":
                message = f"{call.intent.tool} may or may not have happened; {by} failed the run."
                recorder.end(error=ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message))
                return
            happened, settled_at = answer.outcome == "happened", call.intent.deadline + CLOCK_SKEW
            if not happened and SYSTEM_CLOCK.now() < settled_at:
                raise Conflict(
                    f"The call may still take effect until {settled_at:%Y-%m-%d %H:%M:%S} UTC. "
                    "Look again after that, and then answer."
                )
            recorder.record(facts.ToolResolved(call.index, call.intent.tool, happened, content, by))

        return await self._change(tenant, run, act)

    async def continue_run(self, tenant: str, run: str, wanted: Continuation, by: Caller) -> str:
        """A run has one continuation at most: two would each make its next write."""
        entries = await self._read(tenant, run)
        old = Recorder.over(self._journal, entries).state
        if old.result is None or old.result.status == "completed" or not old.accepted.pool:
            raise Conflict(f"{run} cannot be continued: only a run that began and failed can.")
        by.require_agent(old.agent)
        agent = await self._catalogue.find(tenant, old.agent)
        new = names.run_id("continues", run)
        await self._capacity.make_room(tenant, new, 0)
        state = RunState(tenant, old.user, new, old.agent, old.traceparent, agent.spec.version)
        recorder = Recorder(self._journal, state)
        recorder.record(
            structs.replace(
                old.accepted,
                pool=agent.pool,
                origin=run,
                principal=by.principal,
                scopes=by.shared(old.accepted.scopes),
                budget_usd=wanted.budget.usd if wanted.budget else old.accepted.budget_usd,
                deadline=deadline_after(SYSTEM_CLOCK.now(), agent.spec.timeout),
            )
        )
        for fact in inheritance(event.data for entry in entries for event in entry.events):
            recorder.record(fact)
        recorder.record(facts.RunMoved(by.name))
        with suppress(Fenced):
            async with impatiently():
                await recorder.commit()
        return new

    async def _end(self, tenant: str, run: str, error: ErrorInfo) -> RunView:
        def act(recorder: Recorder, _: datetime) -> None:
            if recorder.state.result is None:
                recorder.end(error=error)

        return await self._change(tenant, run, act)

    async def _read(self, tenant: str, run: str) -> list[Entry]:
        entries = await self._journal.read(tenant, run) if names.RUN.fullmatch(run) else []
        if not entries:
            raise no_such_run(run)
        return entries

    async def _change(self, tenant: str, run: str, act: Act) -> RunView:
        async with impatiently():
            entries = await self._read(tenant, run)
            while True:
                recorder = Recorder.over(self._journal, entries)
                last = entries[-1].events[-1]
                written = [last]
                recorder.on_commit = written.extend
                act(recorder, last.time)
                try:
                    await recorder.commit()
                    break
                except Fenced:
                    entries += await self._journal.read(tenant, run, entries[-1].position)
        if len(written) > 1:
            hint = msgspec.json.encode(Eviction(run, recorder.state.ordinal))
            await self._bus.publish(subjects.evict(recorder.state.accepted.pool), hint)
        return view_of(written[-1])
