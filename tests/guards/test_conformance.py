"""One suite for the guardrail in process and the guardrail behind the bus."""

import asyncio
import json
import threading
from typing import get_args

import pytest

from tailrace.bus.remote import CHECK, RemoteGuardrail
from tailrace.config import GuardConfig
from tailrace.errors import Unavailable
from tailrace.guards import DefaultGuardrail
from tailrace_guardrail.server import running
from tailrace_schemas.checks import Check, Stage, Verdict
from tests.guards import own_guards
from tests.guards.samples import KEY, VISA, redaction

LIMITS = {"max_input_bytes": 100, "max_context_bytes": 200, "max_output_bytes": 300}
pytestmark = pytest.mark.settings(guards=LIMITS)


@pytest.fixture
async def remote(settings, bus):
    async with running(settings, bus):
        yield RemoteGuardrail(bus)


@pytest.fixture(params=["local", "remote"])
def guardrail(request):
    if request.param == "local":
        return DefaultGuardrail(GuardConfig(**LIMITS))
    return request.getfixturevalue("remote")


def check(text, stage="tool_result", is_json=False):
    return Check("acme", "support", stage, text, is_json)


async def test_each_of_many_checks_gets_its_own_verdict(guardrail):
    verdicts = await asyncio.gather(
        guardrail.check(check("")),
        guardrail.check(check(f"{VISA} é {KEY}")),
        guardrail.check(check(json.dumps([int(VISA), VISA]), is_json=True)),
    )
    assert verdicts == [
        Verdict("allow"),
        redaction("[REDACTED:card] é [REDACTED:anthropic_key]", "anthropic_key", "card"),
        redaction(f'[{VISA}, "[REDACTED:card]"]', "card"),
    ]


async def test_each_stage_has_its_limit_in_bytes(guardrail):
    for stage in get_args(Stage.__value__):
        key = f"max_{stage}_bytes"
        limit = getattr(GuardConfig(**LIMITS), key)
        assert await guardrail.check(check("é" * (limit // 2), stage)) == Verdict("allow")
        verdict = await guardrail.check(check("é" * (limit // 2) + "!", stage))
        assert (verdict.action, verdict.code) == ("block", "too_large")
        assert f"{limit + 1} bytes; the limit is {limit} (guards.{key})" in verdict.reason


async def test_five_megabytes(guardrail):
    filler = "Nothing to see here. " * 250_000
    verdict = await guardrail.check(check(filler + KEY))
    assert verdict.text.removeprefix(filler) == "[REDACTED:anthropic_key]"
    assert verdict.text.startswith(filler)


async def test_a_large_check_does_not_stall_a_small_one(guardrail, monkeypatch):
    began, may_finish = threading.Event(), threading.Event()
    judge = DefaultGuardrail.judge

    def held_if_large(self, check):
        if check.text != "small":
            began.set()
            assert may_finish.wait(20)
        return judge(self, check)

    monkeypatch.setattr(DefaultGuardrail, "judge", held_if_large)
    large = asyncio.create_task(guardrail.check(check("large " * 200_000)))
    await asyncio.to_thread(began.wait, 20)
    assert await guardrail.check(check("small")) == Verdict("allow")
    assert not large.done()
    may_finish.set()
    assert await large == Verdict("allow")


async def test_a_check_that_raises_blocks_only_itself(remote, monkeypatch, caplog):
    def fragile(self, check):
        if check.text == KEY:
            raise ValueError(check.text)
        return Verdict("allow")

    monkeypatch.setattr(DefaultGuardrail, "judge", fragile)
    verdicts = await asyncio.gather(*(remote.check(check(text)) for text in ("a", KEY, "b")))
    assert [verdict.action for verdict in verdicts] == ["allow", "block", "allow"]
    assert "ValueError" in caplog.text
    assert KEY not in caplog.text + verdicts[1].reason


async def test_without_the_service_there_is_no_verdict(bus):
    with pytest.raises(Unavailable):
        await RemoteGuardrail(bus).check(check("hello"))


async def test_a_piece_of_a_stream_is_settled_in_view_of_what_came_before(guardrail):
    piece = Check("acme", "support", "output", "= hunter2", partial=True, before="password ")
    assert await guardrail.check(piece) == Verdict("allow", settled=2)


@pytest.mark.settings(
    guards={
        "timeout": CHECK.timeout + 0.1,
        "custom": own_guards.CUSTOM,
        "policy": {"rules": [{"name": "s", "guard": "custom", "use": "slow", "action": "block"}]},
    }
)
async def test_a_caller_waits_for_as_long_as_the_rules_may_take(remote):
    assert "did not finish" in (await remote.check(check("hello", "input"))).reason
