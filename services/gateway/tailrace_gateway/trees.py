"""Trees of runs: beginning children, telling parents of their results, and ending whole trees.

Only the journals are consulted, and every step is a fenced append, so any gateway may take any
step at any time.
"""

import asyncio
from contextlib import suppress
from datetime import datetime

from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.door import deadline_after
from tailrace.engine.children import beginning, child_id, waiting
from tailrace.engine.state import RunState
from tailrace.errors import AccessDenied, NotFound
from tailrace.ports import Fenced
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.amending import amend
from tailrace_gateway.catalogue import Catalogue
from tailrace_schemas import names, scopes
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import Child, ChildFinished, RunAccepted, RunReleased, RunResult

_PARENT_ENDED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled, as its parent run was ended.")
_MOST_PLACES = 64


def _is_own(parent: RunState, child: Child) -> bool:
    """A runner names the children, and could otherwise read or cancel any run as one."""
    return any(child.run == child_id(parent, child.call, place) for place in range(_MOST_PLACES))


class Trees:
    def __init__(self, bus: Bus, catalogue: Catalogue) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._catalogue = catalogue

    async def reconcile(self, tenant: str, parent: str) -> None:
        """Begin the children that have not begun, and fold in those that have ended."""
        await amend(self._bus, tenant, parent, lambda recorder, _: self._settle(recorder))

    async def end(self, recorder: Recorder, error: ErrorInfo) -> None:
        """End a run that has no result yet, after everything below it. May raise Fenced."""
        state = recorder.state
        if state.result is not None:
            return
        if not state.live_children():
            recorder.end(error=error)
            return
        if state.released is None or state.released.ending is None:
            # Stored first, or the end of its last child would wake the run for another step.
            recorder.record(RunReleased("children", None, "Ending its child runs.", error))
            await recorder.commit()
        await self._settle(recorder)

    async def _settle(self, recorder: Recorder) -> None:
        state = recorder.state
        if state.released is None or state.released.reason != "children":
            return
        if not all(_is_own(state, child) for child in state.live_children()):
            raise AccessDenied(f"{state.run} names another run as its child.")
        ending = state.released.ending
        visit = self._look_in_on if ending is None else self._cancel
        children = list(state.live_children())
        results = await asyncio.gather(*(visit(state, child) for child in children))
        for child, result in zip(children, results, strict=True):
            if result is not None:  # Its runner wrote it, and must not answer for a sibling.
                recorder.record(ChildFinished(structs.replace(result, run_id=child.run)))
        if ending is not None:
            recorder.end(error=ending)
        elif any(results) and (left := state.live_children()):
            # So that the run's last event always says whether it can go on.
            recorder.record(waiting(left))

    async def _look_in_on(self, parent: RunState, child: Child) -> RunResult | None:
        last = await self._journal.last(parent.tenant, child.run)
        if last is None:
            await self._begin(parent, child)
            return None
        fact = last.events[-1].data
        return fact if isinstance(fact, RunResult) else None

    async def _cancel(self, parent: RunState, child: Child) -> RunResult | None:
        if await self._journal.last(parent.tenant, child.run) is None:
            await self._begin(parent, child, _PARENT_ENDED)

        async def act(recorder: Recorder, _: datetime) -> None:
            await self.end(recorder, _PARENT_ENDED)

        result = (await amend(self._bus, parent.tenant, child.run, act)).data
        assert isinstance(result, RunResult)
        return result

    async def _begin(self, parent: RunState, child: Child, error: ErrorInfo | None = None) -> None:
        """With an error the child is born ended, which keeps anyone from beginning it later."""
        try:
            agent = await self._catalogue.find(parent.tenant, child.agent)
            pool, version, timeout = agent.pool, agent.spec.version, agent.spec.timeout
        except NotFound as unknown:
            child = structs.replace(child, agent=names.NO_AGENT)
            pool, version, timeout, error = "", "", None, error or unknown.info
        state, (accepted, *rest) = beginning(parent, child, pool)
        assert isinstance(accepted, RunAccepted)
        state.agent_version = version
        # The parent's runner said what rights it began with, but cannot add to its caller's.
        held = scopes.intersection(accepted.scopes, parent.accepted.scopes)
        accepted = structs.replace(accepted, scopes=held)
        deadlines = filter(None, [accepted.deadline, deadline_after(SYSTEM_CLOCK.now(), timeout)])
        recorder = Recorder(self._journal, state)
        for fact in (structs.replace(accepted, deadline=min(deadlines, default=None)), *rest):
            recorder.record(fact)
        if error is not None:
            recorder.end(error=error)
        with suppress(Fenced):
            await recorder.commit()
