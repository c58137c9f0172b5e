"""Asking the ledger for room before a run spends."""

from itertools import count
from typing import TYPE_CHECKING

from tailrace.engine.state import RunState
from tailrace.errors import BudgetExceeded
from tailrace.tasks import until_available
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import CostKind, Grant, Held, Hold

if TYPE_CHECKING:
    from tailrace.driver.shift import Shift


async def reserve(
    shift: "Shift", amount: int, kind: CostKind, item: str, *, within_tool: bool = False
) -> Held | None:
    """Hold a call's worst case, waiting behind other holds. None if interrupted meanwhile."""
    state, recorder = shift.state, shift.recorder
    name = f"{state.run}.{recorder.writer}.{next(shift.hold_numbers)}"
    for rounds in count(1):
        beside = held_by_tools(state)
        may_shrink = bool(state.proxied if within_tool else beside)  # Not its own hold.
        grant = await ask_ledger(shift, name, amount, beside, state.started.ceiling_usd)
        if grant.decision == "granted":
            break
        # Reads that are still running may cost less than they hold.
        if grant.decision == "refused" and not may_shrink:
            raise BudgetExceeded(grant.reason)
        await recorder.commit()  # This run's own last hold may be what is in the way.
        await shift.pause(rounds)
        if shift.interrupted:
            return None
    return Held(name, to_usd(amount), kind, item)


async def ask_ledger(
    shift: "Shift", name: str, amount: int, beside: int, ceiling_usd: str
) -> Grant:
    """`beside` counts against the run's ceiling alone, with what the run has spent."""
    state, recorder = shift.state, shift.recorder
    hold = Hold(
        name,
        state.tenant,
        state.user,
        state.agent,
        state.run,
        amount,
        state.spent + beside,
        to_nanos(ceiling_usd),
        recorder.writer,
        recorder.position,
        state.accepted.shares,
    )
    return await until_available(lambda: shift.host.budget.reserve(hold), recorder.rng)


def held_by_tools(state: RunState) -> int:
    running = (call.intent for call in state.calls if call.phase == "running")
    holds = [intent.held for intent in running if intent and intent.held]
    return sum(to_nanos(held.usd) for held in (*holds, *state.proxied.values()))
