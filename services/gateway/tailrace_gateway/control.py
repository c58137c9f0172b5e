"""What people and timers do to a run. Each is a fenced append, so it needs no runner to be up."""

from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.door import deadline_after, screen
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.endings import inheritance
from tailrace.engine.state import RunState
from tailrace.errors import Conflict
from tailrace.ports import Fenced, Guardrail
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.amending import Act, amend
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import impatiently
from tailrace_gateway.trees import Trees
from tailrace_gateway.watching import RunView, read_run, view_of
from tailrace_schemas import facts, names
from tailrace_schemas.api import Continuation, Resolution
from tailrace_schemas.errors import ErrorCode, ErrorInfo


class RunControl:
    def __init__(
        self, bus: Bus, guardrail: Guardrail, catalogue: Catalogue, capacity: Capacity
    ) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._guardrail = guardrail
        self._catalogue = catalogue
        self._capacity = capacity
        self._trees = Trees(bus, catalogue)

    async def cancel(self, tenant: str, run: str, by: str) -> RunView:
        return await self._end(tenant, run, ErrorInfo(ErrorCode.CANCELLED, f"Cancelled by {by}."))

    async def fail(self, tenant: str, run: str, by: str) -> RunView:
        error = ErrorInfo(ErrorCode.FAILED_BY_OPERATOR, f"Failed by {by}.")
        return await self._end(tenant, run, error)

    async def expire(self, tenant: str, run: str) -> None:
        async def act(recorder: Recorder, _: datetime) -> None:
            deadline = recorder.state.accepted.deadline
            if deadline and deadline <= SYSTEM_CLOCK.now():
                await self._trees.end(recorder, DEADLINE_PASSED)

        await self._change(tenant, run, act)

    async def release_if_stalled(self, tenant: str, run: str, grace: float) -> None:
        async def act(recorder: Recorder, last_heard: datetime) -> None:
            claim, now = recorder.state.claim, SYSTEM_CLOCK.now()
            if claim and now - last_heard > timedelta(seconds=claim.step_seconds + grace):
                silent = f"{claim.runner} has written nothing since {last_heard:%H:%M:%S} UTC."
                recorder.record(facts.RunReleased("stalled", now, silent))

        await self._change(tenant, run, act)

    async def move(self, tenant: str, run: str, by: str) -> RunView:
        async def act(recorder: Recorder, _: datetime) -> None:
            state = recorder.state
            if state.result is not None or state.claim is not None:
                raise Conflict(f"{run} is running or has ended; only a waiting run can be moved.")
            if state.live_children():
                raise Conflict(f"{run} waits for its child runs, and cannot be moved before.")
            if _lacks_its_turn(state):
                raise Conflict(f"{run} waits for its turn, and will begin on the current agent.")
            recorder.record(facts.RunMoved(by))

        return await self._change(tenant, run, act)

    async def resolve(self, tenant: str, run: str, answer: Resolution, by: str) -> RunView:
        agent = (await read_run(self._journal, tenant, run))[0].events[0].agent
        result, _ = await screen(self._guardrail, tenant, agent, "tool_result", answer.result)
        content = result if isinstance(result, str) else msgspec.json.encode(result).decode()

        async def act(recorder: Recorder, _: datetime) -> None:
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
        entries = await read_run(self._journal, tenant, run)
        old = Recorder.over(self._journal, entries).state
        if old.result is None or old.result.status == "completed" or not old.accepted.pool:
            raise Conflict(f"{run} cannot be continued: only a run that began and failed can.")
        if old.accepted.parent is not None:
            raise Conflict(f"{run} is a child run. Continue {old.accepted.root} instead.")
        if _lacks_its_turn(old):
            raise Conflict(f"{run} ended before its turn in its session. Send the task anew.")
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
        return await self._change(tenant, run, lambda recorder, _: self._trees.end(recorder, error))

    async def _change(self, tenant: str, run: str, act: Act) -> RunView:
        return view_of(await amend(self._bus, tenant, run, act))


def _lacks_its_turn(state: RunState) -> bool:
    return state.accepted.joins_session and state.joined is None
