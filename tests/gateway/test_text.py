"""A model's text as it is written, over SSE and NATS; and what readers are not shown."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from tailrace import Agent, Client, Discard, Result, Text
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import RemoteGuardrail
from tailrace.errors import Unavailable
from tailrace.models.scripted import ScriptedModel
from tailrace.ports import CallFailed
from tailrace_gateway.live_events import Listener
from tailrace_gateway.outbound import Outbound
from tailrace_schemas import subjects
from tailrace_schemas.checks import Verdict
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.events import TEXT_DELTA
from tests.gateway.kit import Gate, Inbox, echo, kinds
from tests.support.servers import TOKENS
from tests.support.waiting import eventually

OPENING = "It was a dark night, and the rain fell. " * 20


class Halting(ScriptedModel):
    """Writes an opening, waits at its gate, and then fails `failures` times before it ends."""

    def __init__(self, failures=0):
        super().__init__([OPENING + "The end."])
        self.start, self.gate, self.failures = Gate(), Gate(), failures

    def prepare(self, request):
        call = super().prepare(request)

        async def send(on_text):
            await self.start.pass_through("model")
            on_text(OPENING)
            await self.gate.pass_through("model")
            if self.failures:
                self.failures -= 1
                raise CallFailed("Cut.", code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True)
            return await call.send()

        known = {name: getattr(call, name) for name in ("bound", "body", "input_tokens")}
        return SimpleNamespace(send=send, **known)


@pytest.fixture
def settling(monkeypatch):
    """A guardrail that holds no partial text back, whatever the default one does."""
    check = RemoteGuardrail.check

    async def at_once(self, asked):
        return (
            Verdict("allow", settled=len(asked.text)) if asked.partial else await check(self, asked)
        )

    monkeypatch.setattr(RemoteGuardrail, "check", at_once)


class Texts(Inbox):
    """Deltas are no events of the journal, so its schema does not have them."""

    @property
    def events(self):
        return [json.loads(message.data) for message in self.messages]


class Frames:
    """Reads a run's server-sent events in the background, as (id, event)."""

    def __init__(self, stack, run):
        self.seen = []
        self.reading = asyncio.create_task(self._read(stack, run))

    async def _read(self, stack, run):
        url = f"{stack.url}/v1/runs/{run}/events"
        async with stack.session.get(url, headers=stack.headers()) as stream:
            while frame := await stream.content.readuntil(b"\n\n"):
                fields = dict(line.split(b": ", 1) for line in frame.strip().split(b"\n"))
                if b"data" in fields:
                    self.seen.append((fields.get(b"id"), json.loads(fields[b"data"])))

    @property
    def deltas(self):
        return [event for _, event in self.seen if event["type"] == TEXT_DELTA]


@pytest.mark.parametrize("progress", ["arrives", "is lost"])
async def test_text_comes_between_its_request_and_the_outcome(
    stack, bus, settling, monkeypatch, progress
):
    publish = Outbound.progress

    async def only_the_end(self, event, encoded):
        if event.type == "tailrace.run.completed.v1":
            await publish(self, event, encoded)

    if progress == "is lost":
        monkeypatch.setattr(Outbound, "progress", only_the_end)
    model = Halting()
    await stack.up(Agent("writer", model=model), without=["runner"])
    on_nats = await Texts.on(await stack.nats(), "tailrace.text.*")
    overheard = await Inbox.on(await stack.nats("globex"), ">")
    run = await stack.submit("writer", stream=True)
    frames = Frames(stack, run)
    await eventually(lambda: frames.seen)
    model.start.open()
    await stack.start("runner")

    [first] = await eventually(lambda: frames.deltas)
    assert first["data"] == {"offset": 0, "text": OPENING}
    stale = json.dumps(first | {"ordinal": first["ordinal"] - 1}).encode()
    await bus.publish(subjects.text("acme", run), stale)
    model.gate.open()
    await frames.reading

    assert [event for place, event in frames.seen if place] == await stack.events(run)
    names = kinds(event for _, event in frames.seen)
    between = frames.seen[names.index("model.requested") + 1 : names.index("model.replied")]
    assert between == [(None, delta) for delta in frames.deltas]
    assert {delta["ordinal"] for delta in frames.deltas} == {names.index("model.requested") + 1}
    pieces = [e["data"]["text"] for e in await on_nats.take(3) if e["ordinal"] == first["ordinal"]]
    assert "".join(pieces) == OPENING + "The end."
    assert overheard.messages == []


async def test_a_task_without_stream_publishes_no_text(stack):
    await stack.up(echo())
    texts = await Texts.on(await stack.nats(), "tailrace.text.*")
    await stack.result(await stack.submit("echo"))
    streamed = await stack.submit("echo", stream=True)
    assert {event["run"] for event in await texts.take(1)} == {streamed}


async def test_the_client_is_told_to_discard_a_call_that_is_made_again(
    stack, settling, monkeypatch
):
    model, read = Halting(failures=1), JetStreamJournal.read

    async def once_the_reader_listens(*arguments):
        model.start.open()
        return await read(*arguments)

    await stack.up(Agent("writer", model=model))
    monkeypatch.setattr(JetStreamJournal, "read", once_the_reader_listens)
    pieces = []
    async with Client(stack.url, TOKENS["acme"]) as client:
        async for piece in client.stream("writer", "Write."):
            pieces.append(piece)
            model.gate.open()

    *after, result = pieces[pieces.index(Discard(1)) + 1 :]
    assert isinstance(pieces[0], Text) and isinstance(result, Result)
    assert "".join(piece.text for piece in after) == result.output == OPENING + "The end."


async def test_a_reader_that_never_reads_is_kept_a_bounded_amount():
    listener, piece = Listener(), b"x" * 1000
    for _ in range(10_000):
        await listener.hear(SimpleNamespace(data=piece))
    kept = 0
    async with asyncio.timeout(30):  # It must learn of the loss at once, and not by its timeout.
        while heard := await listener.take(3600):
            kept += sum(map(len, heard))
    assert 0 < kept < 2 << 20


async def test_reasoning_stays_in_the_journal(stack):
    given = []

    def script(request):
        given.extend(message.native for message in request.messages if isinstance(message, Reply))
        return Reply("end", "Hello.", native={"api": "unguarded thought"})

    await stack.up(Agent("thinker", model=ScriptedModel(script)), without=["runner"])
    progress = await Inbox.on(await stack.nats(), "tailrace.progress.*")
    runs = [await stack.submit("thinker", session="s") for _ in range(2)]
    live = [Frames(stack, run) for run in runs]
    await eventually(lambda: all(frames.seen for frames in live))
    await stack.start("runner")
    await asyncio.gather(*(frames.reading for frames in live))
    stored = [await stack.events(run) for run in runs]

    assert given == [{"api": "unguarded thought"}]
    assert [[event for _, event in frames.seen] for frames in live] == stored
    published = await progress.take(sum(map(len, stored)))
    assert "Hello." in json.dumps(stored[1][1]) and "unguarded" not in json.dumps(
        [stored, published]
    )


async def test_events_so_far_are_an_error_if_the_journal_cannot_be_read(stack, monkeypatch):
    async def away(*_):
        raise Unavailable("NATS is not answering.")

    await stack.up(echo())
    run = await stack.submit("echo")
    await stack.result(run)
    monkeypatch.setattr(JetStreamJournal, "read", away)
    answer = await stack.http("GET", f"/v1/runs/{run}/events", follow="false")
    assert answer.problem == (503, "unavailable")


async def test_a_run_behind_a_stop_switch_says_so(stack):
    await stack.up(echo())
    await stack.ok("POST", "/v1/switches", {"agent": "echo", "reason": "Audit."}, who="operator")
    view = await stack.view(await stack.submit("echo"))
    assert (view["status"], view["reason"]) == ("queued", "The stop switch is on. Audit.")
