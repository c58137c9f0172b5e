"""What people and timers do to a run. Each is a fenced append, so it needs no runner to be up."""

from datetime import datetime, timedelta

import msgspec

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.door import screen
from tailrace.driver.attempt import CLOCK_SKEW
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.errors import Conflict
from tailrace.ports import Guardrail
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.amending import Act, amend
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.trees import Trees
from tailrace_gateway.watching import RunView, read_run, view_of
from tailrace_schemas import facts
from tailrace_schemas.api import Resolution
from tailrace_schemas.errors import ErrorCode, ErrorInfo


class RunControl:
    def __init__(self, bus: Bus, guardrail: Guardrail, catalogue: Catalogue) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._guardrail = guardrail
        self._trees = Trees(bus, catalogue)

    async def cancel(self, tenant: str, run: str, by: str, *, undo: bool = True) -> RunView:
        """The result; or, if there are effects to undo first, the run's status."""
        error = ErrorInfo(ErrorCode.CANCELLED, f"Cancelled by {by}.")
        return await self._end(tenant, run, error, undo)

    async def fail(self, tenant: str, run: str, by: str) -> RunView:
        """It undoes nothing, so that it needs no runner, and the run can be continued."""
        error = ErrorInfo(ErrorCode.FAILED_BY_OPERATOR, f"Failed by {by}.")
        return await self._end(tenant, run, error, undo=False)

    async def expire(self, tenant: str, run: str) -> None:
        async def act(recorder: Recorder, _: datetime) -> None:
            deadline = recorder.state.deadline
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
            if state.lacks_its_turn:
                raise Conflict(f"{run} waits for its turn, and will begin on the current agent.")
            recorder.close_loose_ends()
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
                recorder.fail(ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message), given_up=call.index)
                return
            happened, settled_at = answer.outcome == "happened", call.intent.deadline + CLOCK_SKEW
            if not happened and SYSTEM_CLOCK.now() < settled_at:
                raise Conflict(
                    f"The call may still take effect until {settled_at:%Y-%m-%d %H:%M:%S} UTC. "
                    "Look again after that, and then answer."
                )
            recorder.record(facts.ToolResolved(call.index, call.intent.tool, happened, content, by))

        return await self._change(tenant, run, act)

    async def _end(self, tenant: str, run: str, error: ErrorInfo, undo: bool) -> RunView:
        async def act(recorder: Recorder, _: datetime) -> None:
            await self._trees.end(recorder, error, undo=undo)

        return await self._change(tenant, run, act)

    async def _change(self, tenant: str, run: str, act: Act) -> RunView:
        return view_of(await amend(self._bus, tenant, run, act))
