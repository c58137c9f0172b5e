"""A run and its children in one process, where no gateway begins them or asks a person."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from msgspec import structs

from tailrace.approvals import Approver, Verdict
from tailrace.driver.host import Host, Hosted
from tailrace.driver.loop import claim, drive
from tailrace.driver.shift import Ending, log
from tailrace.engine.approvals import decided
from tailrace.engine.children import beginning
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.endings import taking_up
from tailrace.engine.learning import extraction_of
from tailrace.engine.state import RunState
from tailrace.errors import RunCancelled, RunError, TailraceError
from tailrace.ports import Journal
from tailrace.recorder import Recorder
from tailrace.threads import in_own_thread, is_async
from tailrace_schemas.approvals import Approval, Decision
from tailrace_schemas.facts import Child, ChildFinished

_CANCELLED = RunCancelled("The caller cancelled the run.").info


@dataclass(frozen=True, slots=True)
class Tree:
    host: Host
    journal: Journal
    find: Callable[[str], Awaitable[Hosted]]
    """Another agent, by its name. May raise a TailraceError."""
    approver: Approver | None = None

    async def run(self, hosted: Hosted, recorder: Recorder) -> Ending:
        """Drive a run to its result. If cancelled, it undoes its effects before it stops."""
        try:
            return await self._to_result(hosted, recorder)
        except asyncio.CancelledError:
            if recorder.state.result is None and recorder.state.undoing is None:
                recorder.fail(recorder.state.fatal or _CANCELLED)
            if recorder.state.result is None:
                await self._to_result(hosted, recorder)
            await recorder.commit()
            raise

    async def _to_result(self, hosted: Hosted, recorder: Recorder) -> Ending:
        state, ending = recorder.state, Ending()
        while state.result is None:
            if state.asking is not None:
                ending.cause = await self.ask(recorder, state.asking)
            elif state.live_children():
                await self._run_children(hosted, recorder)
            else:
                claim(recorder, hosted, "library", wake=0, delivery=1)
                cause, ending = ending.cause, await drive(self.host, hosted, recorder)
                ending.cause = cause or ending.cause
        await recorder.commit()
        recorder.on_commit = None  # Or the run's state would wait for the cycle collector.
        if state.result.extraction is not None:
            await self._extract(hosted, state)
        return ending

    async def ask(self, recorder: Recorder, approval: Approval) -> Exception | None:
        now, deadline = recorder.clock.now(), recorder.state.accepted.deadline
        until = min(approval.expires_at, deadline or approval.expires_at)
        limit = asyncio.timeout((until - now).total_seconds())
        try:
            async with limit:
                decision = _as_decision(await self._verdict(approval))
            recorder.record(decided(approval, decision, decision.user or "the caller", now))
        except Exception as error:
            if not limit.expired():
                said = error.message if isinstance(error, TailraceError) else type(error).__name__
                recorder.fail(RunError(f"The approve callback failed: {said}").info)
                return error
            if until == deadline:
                recorder.fail(DEADLINE_PASSED)
            else:
                recorder.record(structs.replace(approval, status="expired"))
        return None

    async def _verdict(self, approval: Approval) -> Verdict:
        assert self.approver is not None
        ask = partial(self.approver, approval)
        verdict = ask() if is_async(self.approver) else in_own_thread(ask, "approve")
        return await cast("Awaitable[Verdict]", verdict)

    async def _run_children(self, hosted: Hosted, parent: Recorder) -> None:
        running: list[asyncio.Task[None]] = []

        async def run_one(child: Child) -> None:
            await self._run_child(hosted, parent, child)
            if parent.state.fatal is not None:
                for sibling in running:
                    if sibling is not asyncio.current_task() and not sibling.cancelling():
                        sibling.cancel()

        async with asyncio.TaskGroup() as group:
            running += [group.create_task(run_one(each)) for each in parent.state.live_children()]

    async def _run_child(self, hosted: Hosted, parent: Recorder, child: Child) -> None:
        state, first = beginning(parent.state, child, pool="")
        recorder = Recorder(self.journal, state)
        for fact in first:
            recorder.record(fact)
        try:
            if child.origin is not None:
                entries = await self.journal.read(state.tenant, child.origin)
                past = [event.data for entry in entries for event in entry.events]
                for fact in taking_up(past, child, parent.state):
                    recorder.record(fact)
            if child.agent != hosted.agent.name:
                hosted = await self.find(child.agent)
            await self.run(hosted, recorder)
        except TailraceError as error:
            recorder.end(error=error.info)
            await recorder.commit()
        finally:
            if state.result is None:
                recorder.end(error=_CANCELLED)
            assert state.result is not None
            parent.record(ChildFinished(state.result))

    async def _extract(self, hosted: Hosted, source: RunState) -> None:
        state, accepted = extraction_of(source)
        recorder = Recorder(self.journal, state)
        recorder.record(accepted)
        await self.run(hosted, recorder)
        if state.result is not None and (error := state.result.error):
            log.warning("No facts were extracted from %s: %s", source.run, error.code)


def _as_decision(verdict: object) -> Decision:
    match verdict:
        case Decision():
            return verdict
        case bool():
            return Decision("approve" if verdict else "deny")
        case str():
            return Decision("answer", answer=verdict)
    raise RunError(f"it returned {type(verdict).__name__}, not True, False, text or a Decision.")
