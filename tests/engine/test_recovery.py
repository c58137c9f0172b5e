"""Races over a business key that are too narrow for the simulation to meet in a short run."""

import asyncio
from datetime import timedelta

import msgspec
import pytest

from tailrace import Agent, tool
from tailrace.budget import RunCeiling
from tailrace.config import GuardConfig
from tailrace.driver import Host, Hosted
from tailrace.driver.operations import Record
from tailrace.driver.recovery import recover
from tailrace.driver.shift import Ending, Shift
from tailrace.errors import OutcomeUnknown
from tailrace.guards import DefaultGuardrail
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.recorder import Recorder
from tailrace_schemas import facts
from tests.engine.runs import LATER, NOW, Run

MINUTE = timedelta(minutes=1)


class Clock:
    def __init__(self, time):
        self.time = time

    def now(self):
        return self.time


async def recover_in(run, keys, clock, reconcile=None):
    @tool(key=lambda: "order")
    async def write() -> str:
        raise AssertionError("recovery never runs the tool")

    if reconcile:
        write.reconcile(reconcile)
    host = Host(DefaultGuardrail(GuardConfig()), RunCeiling(), keys)
    hosted = Hosted(Agent("agent", tools=[write]), "smart", lambda _: None)
    recorder = Recorder(MemoryJournal(), run.state, clock=clock)
    try:
        return await recover(Shift(host, hosted, recorder, Ending()), run.state.calls[0])
    finally:
        recorder.abandon()


def in_doubt():
    return Run.begun().calls("write").start(0, "key", business_key="order").claim()


async def test_a_key_that_was_free_before_the_deadline_proves_nothing_after_it():
    clock = Clock(NOW)

    class SlowKeys(MemoryKeyValue):
        async def get(self, key):
            found = await super().get(key)
            clock.time = LATER + MINUTE  # Meanwhile a frozen runner may take the key, and act.
            return found

    run = in_doubt()
    assert await recover_in(run, SlowKeys(), clock) is not None
    assert run.effects == ["unknown"]


@pytest.mark.parametrize(("deadline", "state"), [(LATER, "free"), (LATER + MINUTE, "pending")])
async def test_a_persons_no_frees_the_key_only_of_the_try_they_were_asked_about(deadline, state):
    keys = MemoryKeyValue()
    await keys.swap("acme.key", msgspec.json.encode(Record("pending", "other", deadline)), 0)
    answered = in_doubt().add(facts.ToolResolved(0, "write", False, "", "me"))
    an_hour_on = NOW + 60 * MINUTE
    continued = answered.continued(now=an_hour_on)
    await recover_in(continued, keys, Clock(an_hour_on))
    assert msgspec.json.decode((await keys.get("acme.key")).value)["state"] == state


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, ConnectionError])
async def test_whatever_reconcile_raises_the_outcome_stays_unknown(error):
    async def reconcile() -> None:
        raise error

    run = Run.begun().calls("write").start(0).claim()
    with pytest.raises(OutcomeUnknown, match=error.__name__):
        await recover_in(run, MemoryKeyValue(), Clock(LATER + MINUTE), reconcile)
    assert run.effects == ["unknown"]
