"""Letting a stepped run take one step, and saying where any run stands."""

import asyncio
import time
from contextlib import suppress
from functools import partial

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.children import is_own
from tailrace.engine.state import RunState
from tailrace.errors import Conflict
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.approvals import is_of
from tailrace_gateway.ballast import InsistentJournal
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import impatiently
from tailrace_gateway.live_events import LOOK_ANYWAY_SECONDS
from tailrace_gateway.watching import Watcher, no_such_run, read_run
from tailrace_schemas import facts, names, subjects
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import Event
from tailrace_schemas.stepping import Position

_FIRST_LOOK_AT_CHILDREN = 0.02


async def advance(bus: Bus, caller: Caller, run: str, ordinal: int) -> None:
    """A run that has gone past `ordinal` is left alone, so asking again takes no second step."""
    journal = InsistentJournal(bus)
    async with impatiently():
        while True:
            entry = await journal.last(caller.tenant, run) if names.RUN.fullmatch(run) else None
            if entry is None:
                raise no_such_run(run)
            last = entry.events[-1]
            if last.ordinal > ordinal:
                return None
            if last.ordinal < ordinal or not _after(last).is_paused:
                raise Conflict(f"{run} is not waiting to be advanced from event {ordinal}.")
            recorder = Recorder(journal, _envelope_of(last), entry.position)
            recorder.record(facts.RunAdvanced(caller.name))
            with suppress(Fenced):
                return await recorder.commit()


def _envelope_of(last: Event[facts.Fact]) -> RunState:
    """Only what the next event is stamped with. The rest would take a read of every step."""
    whose = last.tenant, last.user, last.run, last.agent, last.traceparent
    return RunState(*whose, last.agentversion, last.ordinal, claims=last.claim)


async def position(bus: Bus, watcher: Watcher, tenant: str, run: str, wait: float) -> Position:
    """Wait up to `wait` seconds while the run is `working`."""
    if not names.RUN.fullmatch(run):
        raise no_such_run(run)
    journal, give_up = JetStreamJournal(bus), time.monotonic() + wait
    soon = _FIRST_LOOK_AT_CHILDREN
    async with watcher.listening(subjects.progress(tenant, run)) as progress:
        while True:
            found = _after(await watcher.last_event(tenant, run))
            pause: float = LOOK_ANYWAY_SECONDS
            if found.state == "children":
                found = await _among_children(journal, tenant, run)
                # A child's beginning is no event of its parent's.
                pause = soon = min(2 * soon, pause)
            left = give_up - time.monotonic()
            if found.state != "working" or left <= 0 or progress.dismissed:
                return found
            await progress.take(min(left, pause))


def _after(last: Event[facts.Fact]) -> Position:
    at = partial(Position, last.run, last.ordinal)
    match fact := last.data:
        case facts.RunResult(error=error):
            return at(fact.status, error_code=error.code if error else None, cost_usd=fact.cost_usd)
        case Approval(status="pending") if is_of(fact, last.run):
            return at("approval", approval=fact.id)
        case facts.RunReleased(
            reason="model_step" | "tool_step" | "outcome_unknown" | "children" as reason
        ):
            return at(reason)
    return at("working")


async def _among_children(journal: JetStreamJournal, tenant: str, run: str) -> Position:
    """It is `working` until they have all begun, and again once they have all ended."""
    state = Recorder.over(journal, await read_run(journal, tenant, run)).state
    children = [child.run for child in state.live_children() if is_own(state, child)]
    latest = await asyncio.gather(*(journal.last(tenant, child) for child in children))
    going = tuple(
        child
        for child, last in zip(children, latest, strict=True)
        if last and not isinstance(last.events[-1].data, facts.RunResult)
    )
    if going and all(latest):
        return Position(run, state.ordinal, "children", children=going)
    return Position(run, state.ordinal, "working")
