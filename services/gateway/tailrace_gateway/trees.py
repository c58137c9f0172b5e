"""Trees of runs: beginning children, telling parents of their results, and ending whole trees.

Only the journals are consulted, and every step is a fenced append, so any gateway may take any
step at any time.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal, MissingRecord
from tailrace.bus.objects import MissingPayload
from tailrace.bus.records import Forged
from tailrace.door import deadline_after
from tailrace.engine.children import MOST_DEPTH, beginning, is_proper, waiting
from tailrace.engine.endings import taking_up
from tailrace.engine.state import RunState
from tailrace.engine.undoing import was_undone
from tailrace.errors import Conflict, NotFound
from tailrace.ports import Entry, Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.amending import Act, amend
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.watching import read_run
from tailrace_schemas import names, scopes
from tailrace_schemas.conversation import Usage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import Child, ChildFinished, Fact, RunAccepted, RunReleased, RunResult
from tailrace_schemas.money import to_nanos, to_usd

log = logging.getLogger("tailrace.gateway")

_PARENT_ENDED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled, as its parent run was ended.")
_TOO_DEEP = ErrorInfo(ErrorCode.DEPTH_LIMIT, f"No tree is deeper than {MOST_DEPTH} runs.")
_IMPROPER = ErrorInfo(ErrorCode.FORBIDDEN, "Its parent may not begin such a child.")
_DAMAGED = ErrorInfo(ErrorCode.AGENT_ERROR, "A journal that it depends on is damaged.")
_FROM_FORGED_FACTS = AssertionError, LookupError, RuntimeError, TypeError, ValueError
_MOST_SPENT = to_nanos("999999999")


class Trees:
    def __init__(self, bus: Bus, catalogue: Catalogue) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._catalogue = catalogue

    async def reconcile(self, tenant: str, parent: str) -> None:
        """Begin the children that have not begun, and fold in those that have ended."""
        await self._amend(tenant, parent, lambda recorder, _: self._settle(recorder))

    async def end(self, recorder: Recorder, error: ErrorInfo, *, undo: bool = True) -> None:
        """End a run after everything below it, or set them undoing. May raise Fenced."""
        state, released = recorder.state, recorder.state.released
        if state.result is not None or (undo and state.undoing is not None):
            return
        if not state.live_children():
            _conclude(recorder, error, undo)
            return
        if released is None or released.ending is None or (released.undo and not undo):
            # Stored first, or the end of its last child would wake the run for another step.
            recorder.record(RunReleased("children", None, "Ending its child runs.", error, undo))
            await recorder.commit()
        await self._settle(recorder)

    async def _settle(self, recorder: Recorder) -> None:
        state, released = recorder.state, recorder.state.released
        if released is None or released.reason != "children":
            return
        children = state.live_children()
        ending = released.ending
        visit = self._look_in_on if ending is None else partial(self._cancel, undo=released.undo)
        results = await asyncio.gather(*(_result_of(state, child, visit) for child in children))
        for child, result in zip(children, results, strict=True):
            if result is not None:
                # Its runner wrote it: it must not answer for a sibling, or overflow the total.
                cost = to_usd(min(to_nanos(result.cost_usd), max(0, _MOST_SPENT - state.spent)))
                result = structs.replace(result, run_id=child.run, cost_usd=cost)
                recorder.record(ChildFinished(result))
        left = state.live_children()
        if ending is not None and not left:
            _conclude(recorder, ending, released.undo)
        elif ending is None and state.fatal is not None:
            await self.end(recorder, state.fatal)
        elif left and any(results):
            # So that the run's last event always says whether it can go on.
            recorder.record(released if ending else waiting(left))

    async def _look_in_on(self, parent: RunState, child: Child) -> RunResult | None:
        last = await self._journal.last(parent.tenant, child.run)
        if last is None:
            await self._begin(parent, child)
            return None
        fact = last.events[-1].data
        return fact if isinstance(fact, RunResult) else None

    async def _cancel(self, parent: RunState, child: Child, undo: bool) -> RunResult | None:
        if await self._journal.last(parent.tenant, child.run) is None:
            await self._begin(parent, child, _PARENT_ENDED)

        async def act(recorder: Recorder, _: datetime) -> None:
            await self.end(recorder, _PARENT_ENDED, undo=undo)

        result = await self._amend(parent.tenant, child.run, act)
        return result if isinstance(result, RunResult) else None

    async def _begin(self, parent: RunState, child: Child, error: ErrorInfo | None = None) -> None:
        """With an error the child is born ended, which keeps anyone from beginning it later."""
        try:
            agent = await self._catalogue.find(parent.tenant, child.agent)
            pool, version, timeout = agent.pool, agent.spec.version, agent.spec.timeout
        except NotFound as unknown:
            child = structs.replace(child, agent=names.NO_AGENT)
            pool, version, timeout, error = "", "", None, error or unknown.info
        state, (accepted, *rest) = beginning(parent, child, pool)
        if len(parent.accepted.shares) >= MOST_DEPTH:
            error = error or _TOO_DEEP
        if child.origin is not None:
            try:
                rest += taking_up(await self._past_of(parent, child), child, parent)
            except (NotFound, Conflict) as refusal:
                error = error or refusal.info
        assert isinstance(accepted, RunAccepted)
        state.agent_version = version
        # The parent's runner said what rights it began with, but cannot add to its caller's.
        held = scopes.intersection(accepted.scopes, parent.accepted.scopes)
        accepted = structs.replace(accepted, scopes=held)
        recorder = self._recorder_of(state)
        own_deadline = None if child.undoes else deadline_after(recorder.clock.now(), timeout)
        deadlines = filter(None, [accepted.deadline, own_deadline])
        for fact in (structs.replace(accepted, deadline=min(deadlines, default=None)), *rest):
            recorder.record(fact)
        if error is _PARENT_ENDED and parent.released and parent.released.undo:
            recorder.fail(error)
        elif error is not None:
            recorder.end(error=error)
        with suppress(Fenced):
            await recorder.commit()

    async def _past_of(self, parent: RunState, child: Child) -> list[Fact]:
        """A runner names the origin, so it must be a child of this run or of one it copied."""
        assert child.origin is not None
        entries = await self._read(parent.tenant, child.origin)
        origin, elder = Recorder.over(self._journal, entries).state, parent
        while origin.accepted.parent not in (elder.run, elder.accepted.origin):
            copied = await self._read(parent.tenant, elder.accepted.origin or "")
            elder = Recorder.over(self._journal, copied).state
        if origin.accepted.parent is None or origin.agent != child.agent or origin.result is None:
            raise Conflict(f"{child.origin} is not an ended child of {parent.run}.")
        # One that was refused its origin's past has none, and to take that up would begin afresh.
        while origin.setup is None and origin.accepted.origin is not None:
            entries = await self._read(parent.tenant, origin.accepted.origin)
            origin = Recorder.over(self._journal, entries).state
            if origin.user != parent.user or origin.agent != child.agent:
                raise Conflict(f"{child.origin} does not carry on a child of {parent.run}.")
        if child.undoes is None and was_undone(origin):
            raise Conflict(f"{child.origin} has begun to undo its effects.")
        return [event.data for entry in entries for event in entry.events]

    async def _read(self, tenant: str, run: str) -> list[Entry]:
        return await read_run(self._journal, tenant, run)

    async def _amend(self, tenant: str, run: str, act: Act) -> Fact:
        return (await amend(self._bus, tenant, run, act)).data

    def _recorder_of(self, state: RunState) -> Recorder:
        return Recorder(self._journal, state)


async def _result_of(
    parent: RunState,
    child: Child,
    visit: Callable[[RunState, Child], Awaitable[RunResult | None]],
) -> RunResult | None:
    """What a runner has spoilt counts as a failed child, so that the runs above can still end."""
    error = _IMPROPER
    try:
        if is_proper(parent, child):
            return await visit(parent, child)
    except (Forged, NotFound, MissingRecord, MissingPayload, *_FROM_FORGED_FACTS) as damage:
        log.error("Gave up on %s, a child of %s: %s", child.run, parent.run, type(damage).__name__)
        error = _DAMAGED
    task = parent.accepted.task_id
    return RunResult(child.run, task, "failed", None, error, (), None, Usage(), "0.00")


def _conclude(recorder: Recorder, error: ErrorInfo, undo: bool) -> None:
    if undo:
        recorder.fail(error)
    else:
        recorder.end(error=recorder.state.undoing or error)
