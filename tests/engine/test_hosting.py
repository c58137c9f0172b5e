"""What only a deployment's host brings about: parking, later claims, and revoked rights."""

from datetime import timedelta

import pytest

from tailrace import Agent, tool
from tailrace.budget import RunCeiling
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.guards import DefaultGuardrail
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace.recorder import Recorder
from tailrace_schemas.errors import ErrorCode
from tests.engine.runs import NOW, Run

OUTAGE = CallFailed(
    "Overloaded.", code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=False, outage=True, retry_after=5
)


class Deployment:
    """One run, with a clock that jumps to each time at which it is to be woken."""

    def __init__(self, authority=None, **accepted):
        self.time = NOW
        self.state = Run(**accepted).state
        self._host = Host(
            DefaultGuardrail(), RunCeiling(), MemoryKeyValue(), can_park=True, authority=authority
        )

    def now(self):
        return self.time

    async def wake(self, agent, alias="smart", **models):
        if self.state.released:
            self.time = self.state.released.until or self.time
        hosted = Hosted(agent, alias, lambda name: ScriptedModel(models[name]))
        recorder = Recorder(MemoryJournal(), self.state, clock=self)
        claim(recorder, hosted, "runner", 1, 1)
        await drive(self._host, hosted, recorder)


async def test_an_outage_parks_a_run_and_uses_none_of_its_attempts():
    deployment, agent = Deployment(), Agent("agent", max_model_attempts=1)
    for _ in range(12):
        await deployment.wake(agent, smart=[OUTAGE])
        assert deployment.state.released.reason == "timer"
    await deployment.wake(agent, smart=["Back."])
    assert deployment.state.result.output == "Back."


async def test_an_outage_of_an_hour_fails_the_run():
    deployment = Deployment()
    while deployment.state.result is None:
        await deployment.wake(Agent("agent"), smart=[OUTAGE])
    assert deployment.state.result.error.code is ErrorCode.MODEL_UNAVAILABLE
    assert timedelta(minutes=60) <= deployment.time - NOW < timedelta(minutes=66)


async def test_a_run_keeps_its_model_when_new_runs_get_another():
    deployment = Deployment()
    await deployment.wake(Agent("agent"), "old", old=[OUTAGE])
    await deployment.wake(Agent("agent"), "new", old=["old"], new=["new"])
    assert deployment.state.result.output == "old"


@pytest.mark.parametrize("left", [None, ("orders:read",)], ids=["revoked", "narrowed"])
async def test_rights_are_looked_up_again_before_each_write(left):
    class Keys:
        held = ("orders:*",)

        async def rights(self, tenant, principal):
            assert (tenant, principal) == ("acme", "key_1")
            return self.held

    made, keys = [], Keys()

    def doing(name, **options):
        async def act():
            made.append(name)
            keys.held = left

        return tool(act, name=name, scopes=["orders:write"], trusted=True, **options)

    tools = [doing("write"), doing("send", effect="read", sends=True), doing("read", effect="read")]
    deployment = Deployment(keys, principal="key_1", scopes=("orders:*",))
    script = [[call("write"), call("write"), call("send"), call("read")], "Done."]
    await deployment.wake(Agent("agent", tools=tools), smart=script)
    assert made == ["write", "read"]


async def test_a_parent_that_is_woken_early_spends_nothing_and_waits_again():
    deployment = Deployment(models=("opus",))
    for _ in range(2):
        await deployment.wake(Agent("agent"), smart=["Too soon."])
        assert (deployment.state.released.reason, deployment.state.spent) == ("children", 0)
    assert len(deployment.state.children) == 1
