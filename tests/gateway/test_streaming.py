"""Server-sent events, and values that are too large for one message."""

import asyncio
import json

import pytest

from tailrace import Agent, Budget, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace_gateway import live_events
from tailrace_gateway.outbound import Outbound
from tests.gateway.kit import EVENTS, Gate, Inbox, echo, kinds
from tests.support.waiting import eventually


def reader(page, *, times=1, gate=None, **options):
    @tool(effect="read")
    async def read() -> str:
        """Read a page."""
        if gate:
            await gate.pass_through("read")
        return page

    def script(request):
        seen = [message.content for message in request.messages if hasattr(message, "content")]
        return call("read") if len(seen) < times else f"{sum(map(len, seen))} {seen[-1][:200]}"

    options = {"budget": Budget(100), "max_steps": times + 1, "max_result_chars": 10**7} | options
    return Agent("reader", model=ScriptedModel(script), tools=[read], **options)


async def opened(stack, run, after=None):
    headers = stack.headers() | ({} if after is None else {"Last-Event-ID": str(after)})
    return await stack.session.get(f"{stack.url}/v1/runs/{run}/events", headers=headers)


async def read_to_end(stream):
    assert stream.headers["Content-Type"].startswith("text/event-stream")
    events = []
    for frame in (await stream.read()).split(b"\n\n")[:-1]:
        if not frame.startswith(b":"):
            id_line, data_line = frame.split(b"\n")
            events.append(json.loads(data_line.removeprefix(b"data: ")))
            assert id_line == b"id: %d" % events[-1]["ordinal"]
    return events


async def test_a_finished_run_resumes_from_every_event(stack):
    await stack.up(reader("one\n\nid: 9\r\ndata: two", times=2))
    run = await stack.submit("reader")
    result = await stack.result(run)
    whole = await read_to_end(await opened(stack, run))
    assert [event["ordinal"] for event in whole] == list(range(1, len(whole) + 1))
    assert whole[-1]["data"] == result and all(map(EVENTS.is_valid, whole))
    for after in range(len(whole)):
        assert await read_to_end(await opened(stack, run, after)) == whole[after:]
    assert (await opened(stack, run, len(whole))).status == 204
    for wrong in (len(whole) + 1, -1, "x", "1.0", "²", "9" * 5000):
        async with await opened(stack, run, wrong) as refused:
            assert refused.status == 400


@pytest.mark.parametrize(
    "copies",
    [lambda _: 1, lambda _: 0, lambda ordinal: ordinal % 3],
    ids=["each once", "all lost", "some lost and some repeated"],
)
async def test_a_live_run_resumes_from_every_event(stack, monkeypatch, copies):
    progress = Outbound.progress

    async def unreliably(self, event, encoded):
        for _ in range(copies(event.ordinal)):
            await progress(self, event, encoded)

    monkeypatch.setattr(Outbound, "progress", unreliably)
    monkeypatch.setattr(live_events, "LOOK_ANYWAY_SECONDS", 0.2)
    gate = Gate()
    await stack.up(reader("A page.", times=40, gate=gate))
    run = await stack.submit("reader")

    async def has_asked_for_the_read():
        return "model.replied" in kinds(so_far := await stack.events(run)) and so_far

    so_far = await eventually(has_asked_for_the_read)
    streams = [await opened(stack, run, after) for after in range(len(so_far) + 1)]
    gate.open()
    followed = await asyncio.gather(*map(read_to_end, streams))
    whole = await stack.events(run)
    assert kinds(whole)[-1] == "run.completed"
    assert followed == [whole[after:] for after in range(len(streams))]


async def test_head_does_not_follow_a_live_run(stack):
    await stack.up(echo(), without=["runner"])
    run = await stack.submit("echo")
    assert (await stack.http("HEAD", f"/v1/runs/{run}/events")).status == 200
    async with asyncio.timeout(20):  # The same connection must be free for the next request.
        assert (await stack.view(run))["status"] == "queued"


async def test_a_5_mb_tool_result_goes_by_reference(stack):
    page = "word " * 1_000_000
    await stack.up(reader(page), without=["runner"])
    progress = await Inbox.on(await stack.nats(), "tailrace.progress.*")
    run = await stack.submit("reader")
    stream = await opened(stack, run)
    await stack.start("runner")
    events = await read_to_end(stream)
    assert events[-1]["data"]["output"].startswith("5000000 word")
    assert events == await stack.events(run)
    place = kinds(events).index("tool.finished")
    assert events[place]["data"]["content"] == page

    published = await progress.take(len(events))
    assert published[place].pop("dataref") == f"/v1/runs/{run}/events"
    del events[place]["data"]
    assert published == events


async def test_a_tool_result_above_the_limit_is_withheld_with_the_cause(stack):
    await stack.up(reader("word " * 2_000_000))
    result = await stack.result(await stack.submit("reader"))
    assert "withheld" in result["output"] and "max_tool_result_bytes" in result["output"]


async def test_a_history_above_the_payload_limit_is_resumed_and_finishes(stack):
    page, gate = "word " * 120_000, Gate()
    agent = reader(page, times=9)
    script = agent.model.script

    async def held_at_the_last_read(request):
        if len(request.messages) == 17:
            await gate.pass_through("model")
        return script(request)

    agent.model.script = held_at_the_last_read
    await stack.up(agent)
    run = await stack.submit("reader")
    await gate.reached()
    await stack.stop("runner")
    gate.open()
    await stack.start("runner")
    assert (await stack.result(run))["output"].startswith(f"{9 * len(page)} word")
    assert kinds(await stack.events(run)).count("tool.finished") == 9


@pytest.mark.settings(guards={"max_output_bytes": 2 << 20})
async def test_a_result_too_large_for_a_message_says_where_it_is(stack):
    answer = "word " * 300_000
    await stack.up(Agent("writer", model=ScriptedModel([answer])))
    inbox = await Inbox.on(await stack.nats())
    await stack.submit("writer")
    [event] = await inbox.take(1)
    assert event["type"] == "tailrace.run.completed.v1" and "data" not in event
    assert (await stack.ok("GET", event["dataref"]))["output"] == answer


async def test_an_answer_above_the_limit_fails_once_with_the_cause(stack):
    await stack.up(Agent("writer", model=ScriptedModel(["word " * 300_000])))
    run = await stack.submit("writer")
    assert "max_output_bytes" in (await stack.result(run))["error"]["message"]
    assert kinds(await stack.events(run)).count("model.requested") == 1
