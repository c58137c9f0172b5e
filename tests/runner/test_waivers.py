"""Which checks a runner may judge itself, and for how long."""

from types import SimpleNamespace

import pytest

from tailrace.bus.calls import Caller
from tailrace.bus.remote import RemoteGuardrail
from tailrace.errors import Unavailable
from tailrace.guards.calls import SET_POLICY
from tailrace_guardrail.server import running
from tailrace_runner import waivers
from tailrace_runner.waivers import WaivedGuardrail
from tailrace_schemas.checks import WAIVER_SECONDS, Check
from tailrace_schemas.policy import PolicyChange, PolicyDraft, PolicyKey
from tests.guards.samples import KEY

pytestmark = pytest.mark.settings(guards={"max_output_bytes": 400})

NO_FIRE = {
    "name": "fire",
    "guard": "content",
    "action": "block",
    "terms": ["fire"],
    "stages": ["tool_result"],
}


def check(text="calm", stage="tool_result", tenant="acme", **more):
    return Check(tenant, "clerk", stage, text, **more)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, time_ns=waivers.time.time_ns)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(waivers, "time", clock)
    return clock


async def waived_and_alone(settings, bus):
    """It has one verdict, and then the service stops."""
    guardrail = WaivedGuardrail(RemoteGuardrail(bus))
    async with running(settings, bus):
        assert (await guardrail.check(check())).action == "allow"
    return guardrail


async def test_only_short_clean_routine_text_is_judged_without_the_service(settings, bus, clock):
    guardrail = await waived_and_alone(settings, bus)
    for routine in check(), check(stage="output"), check("{}", "tool_arguments", effect="read"):
        assert (await guardrail.check(routine)).action == "allow"
    for other in (
        check(f"the key is {KEY}"),
        check("😀" * 101, "output"),
        check(tenant="globex"),
        check("{}", "tool_arguments", effect="write"),
        check("{}", "tool_arguments", effect="read", sends=True),
        check(stage="input"),
        check(stage="memory_write"),
        check(stage="output", partial=True),
        check(placeholders={"<EMAIL_1>": "ann@example.com"}),
    ):
        with pytest.raises(Unavailable):
            await guardrail.check(other)
    clock.now += WAIVER_SECONDS
    with pytest.raises(Unavailable):
        await guardrail.check(check())


async def test_a_runner_of_another_release_gets_no_waiver(settings, bus, clock, monkeypatch):
    monkeypatch.setattr(waivers, "version", lambda _: "0.0.0")
    guardrail = await waived_and_alone(settings, bus)
    with pytest.raises(Unavailable):
        await guardrail.check(check())


async def test_a_policy_holds_from_its_answer_on_and_is_never_waived(settings, bus):
    guardrail = WaivedGuardrail(RemoteGuardrail(bus))
    async with running(settings, bus):
        assert (await guardrail.check(check("fire"))).waiver
        change = PolicyChange(PolicyKey("acme", "tenant"), "ann", PolicyDraft(rules=[NO_FIRE]))
        await Caller(bus, SET_POLICY)(change)
        for text, action in ("fire", "block"), ("calm", "allow"), ("fire", "block"):
            assert (await guardrail.check(check(text))).action == action
