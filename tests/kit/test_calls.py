"""How calls are scheduled, and how each way of ending reaches the model."""

import asyncio
import contextvars
import threading
from itertools import pairwise

import pytest
from pydantic import BaseModel

from tailrace import Agent, LimitReached, ModelError, ToolFailed, ToolRetry, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import ModelRequested, RunResult
from tests.kit.probe import Probe, for_ever


class Order(BaseModel):
    id: str


@pytest.mark.parametrize(
    ("value", "text"),
    [("plain", "plain"), (None, "null"), ([Order(id="é")], '[{"id":"é"}]'), ("\ud800", "?")],
    ids=["text", "none", "models", "surrogate"],
)
async def test_a_result_reaches_the_model_as_text_or_json(value, text):
    probe = Probe(call("get"))
    await probe.use(tool(lambda: value, name="get"))
    assert probe.told == [text]


@pytest.mark.parametrize(
    ("error", "outcomes", "told"),
    [
        (ToolFailed("No such order."), ["failed"], "No such order."),
        (ToolRetry("Busy."), ["retryable"] * 3, "Busy."),
        (KeyError("internal"), ["failed"], "The tool failed with KeyError."),
        (SystemExit(1), ["failed"], "The tool failed with SystemExit."),
        (asyncio.CancelledError(), ["failed"], "The tool failed with CancelledError."),
    ],
)
async def test_a_reads_failure_is_data(virtual_time, error, outcomes, told):
    @tool(effect="read")
    async def find():
        raise error

    probe = Probe(call("find"))
    assert (await probe.use(find)).output == "done"
    assert (probe.outcomes, probe.told) == (outcomes, [told])
    assert probe.request.messages[2].is_error


async def test_a_slow_read_is_cancelled_at_its_timeout_and_tried_again(virtual_time):
    ended = []

    @tool(effect="read", timeout=5, retries=1)
    async def slow():
        try:
            await for_ever()
        finally:
            ended.append(True)

    probe = Probe(call("slow"))
    await probe.use(slow)
    assert (probe.told, len(ended)) == (["The tool did not answer within 5 s."], 2)


async def test_a_blocking_read_is_abandoned_at_its_timeout():
    release = threading.Event()
    probe = Probe(call("stuck"))
    stuck = tool(lambda: release.wait(), name="stuck", effect="read", timeout=0.05, retries=0)
    await probe.use(stuck)
    release.set()
    assert probe.outcomes == ["retryable"]


async def test_retries_back_off_with_jitter_and_respect_after(virtual_time):
    async def gaps(after):
        times = []

        @tool(retries=3)
        async def busy():
            times.append(asyncio.get_running_loop().time())
            raise ToolRetry(after=after)

        await Probe(call("busy")).use(busy)
        return [later - earlier for earlier, later in pairwise(times)]

    first, second = await gaps(0), await gaps(0)
    for gap, longest in zip(first, (0.2, 0.4, 0.8), strict=True):
        assert longest / 2 - 0.01 <= gap <= longest + 0.01
    assert first != pytest.approx(second, abs=1e-5)
    assert await gaps(60) == pytest.approx([60] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("code", "attempts"), [(ErrorCode.MODEL_UNAVAILABLE, 3), (ErrorCode.MODEL_REJECTED, 1)]
)
async def test_only_an_unavailable_model_is_tried_again(virtual_time, code, attempts):
    probe = Probe(CallFailed("No.", code=code, maybe_billed=False))
    with pytest.raises(ModelError) as raised:
        await probe.run(Agent("a", max_model_attempts=3))
    assert (raised.value.code, len(probe.facts(ModelRequested))) == (code, attempts)


async def test_reads_run_together_and_writes_alone_in_the_models_order(virtual_time):
    log = []

    async def work(n: int):
        log.append(f"+{n}")
        await asyncio.sleep(10 - n)
        log.append(f"-{n}")
        return n

    kinds = ["read", "read", "write", "write", "read"]
    probe = Probe([call(kind, n=n) for n, kind in enumerate(kinds)])
    await probe.use(tool(work, name="read", effect="read"), tool(work, name="write"))
    assert " ".join(log) == "+0 +1 -1 -0 +2 -2 +3 -3 +4 -4"
    assert probe.told == list("01234")


async def test_blocking_reads_run_together_and_see_the_callers_context_variables():
    everyone, request = threading.Barrier(16, timeout=20), contextvars.ContextVar("request")

    @tool(effect="read")
    def meet():
        everyone.wait()
        return request.get()

    request.set("r1")
    probe = Probe([call("meet")] * 16)
    await probe.use(meet)
    assert probe.told == ["r1"] * 16


async def test_a_concurrency_limit_spans_runs_and_waiting_is_not_timed(virtual_time):
    running, peaks = set(), []

    @tool(effect="read", concurrency=2, timeout=2)
    async def scarce():
        running.add(asyncio.current_task())
        peaks.append(len(running))
        await asyncio.sleep(1)
        running.remove(asyncio.current_task())

    probes = [Probe([call("scarce")] * 3) for _ in range(4)]
    await asyncio.gather(*(probe.use(scarce) for probe in probes))
    assert max(peaks) == 2
    assert [probe.outcomes for probe in probes] == [["ok"] * 3] * 4


async def test_an_agent_can_call_only_its_own_tools():
    Agent("other", tools=[tool(lambda: "boom", name="wipe")])
    probe = Probe(call("wipe"))
    await probe.use(tool(lambda: 1, name="find"))
    assert probe.told == ["Denied: there is no such tool. The tools are: find."]


async def test_calls_past_the_fan_out_cap_are_denied():
    one = tool(lambda: 1, name="one", effect="read")
    probe = Probe([call("one")] * 3)
    await probe.run(Agent("a", tools=[one], max_calls_per_turn=2))
    assert probe.told[:2] == ["1", "1"]
    assert probe.told[2].startswith("Denied: at most 2 calls")


async def test_a_model_that_never_answers_meets_the_step_cap():
    probe = Probe(*[call("missing")] * 9)
    with pytest.raises(LimitReached, match="max_steps"):
        await probe.run(Agent("a", max_steps=3))
    assert len(probe.facts(ModelRequested)) == 3


@pytest.mark.parametrize(("own", "given"), [(5, None), (None, 5), (5, 500), (500, 5)])
async def test_the_sooner_timeout_ends_the_run(virtual_time, own, given):
    async def slow(_):
        await asyncio.sleep(6)
        return "late"

    with pytest.raises(LimitReached) as raised:
        await Agent("a", model=ScriptedModel(slow), timeout=own).run("go", timeout=given)
    assert raised.value.code is ErrorCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(("effect", "left"), [("read", []), ("write", ["unknown"])])
async def test_cancelling_stops_the_tool_and_ends_the_journal(effect, left):
    began, stopped = asyncio.Event(), asyncio.Event()

    @tool(effect=effect)
    async def slow():
        began.set()
        try:
            await for_ever()
        finally:
            stopped.set()

    probe = Probe([call("slow")] * 2)
    running = asyncio.create_task(probe.use(slow))
    await began.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    (result,) = probe.facts(RunResult)
    assert stopped.is_set()
    assert (result.status, [each.status for each in result.effects]) == ("cancelled", left)
