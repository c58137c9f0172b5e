"""`agent.stream`: text as it is written, held back until the guardrail has settled it."""

import asyncio
from contextlib import aclosing

import pytest

from tailrace import Agent, Discard, GuardBlocked, InvalidOutput, Result, Text, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace_schemas.checks import Verdict
from tailrace_schemas.conversation import Reply, ToolCall
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import RunResult
from tests.kit.probe import Probe, for_ever


class Pairs:
    """Settles all but a last word `top`, since `top secret` is redacted and `top level` blocked."""

    async def check(self, check):
        text = check.text.removesuffix("top ") if check.partial else check.text
        if "top level" in text:
            return Verdict("block")
        if "top secret" in text:
            return Verdict("redact", text.replace("top secret", "***"), settled=len(text))
        return Verdict("allow", settled=len(text))


async def pieces_of(agent, **options):
    return [piece async for piece in agent.stream("go", guardrail=Pairs(), **options)]


def shown(pieces):
    text = ""
    for piece in pieces:
        text = "" if isinstance(piece, Discard) else text + getattr(piece, "text", "")
    return text


async def test_text_comes_in_pieces_with_its_step_and_then_the_result():
    model = ScriptedModel([call("look"), "It is on its way."])
    *text, result = await pieces_of(Agent("a", model=model, tools=[tool(lambda: 1, name="look")]))
    assert len(text) > 1 and {piece.step for piece in text} == {2}
    assert shown(text) == result.output == "It is on its way."


async def test_a_guard_holds_across_the_border_of_two_pieces():
    *text, result = await pieces_of(Agent("a", model=ScriptedModel(["The top secret plan is on."])))
    assert all(isinstance(piece, Text) for piece in text) and len(text) > 1
    assert shown(text) == result.output == "The *** plan is on."


async def test_the_default_guards_let_no_part_of_a_card_through():
    agent = Agent("a", model=ScriptedModel(["Pay with 4242 4242 4242 4242 today."]))
    *text, result = [piece async for piece in agent.stream("go")]
    assert "".join(piece.text for piece in text) == result.output
    assert "42" not in result.output


async def test_a_block_stops_the_text_and_takes_back_what_was_shown():
    got = []
    agent = Agent("a", model=ScriptedModel(["This is top level stuff."]))
    with pytest.raises(GuardBlocked):
        async for piece in agent.stream("go", guardrail=Pairs()):
            got += [piece]
    assert (shown(got[:-1]), got[-1]) == ("This is ", Discard(1))


async def test_a_retry_tells_the_reader_to_discard(virtual_time):
    class CutOnce(ScriptedModel):
        cut = False

        def prepare(self, request):
            if self.cut:
                return super().prepare(request)
            self.cut, self.bound, self.body = True, 1, b""
            return self

        async def send(self, on_text):
            on_text("Half a ")
            await asyncio.sleep(1)
            raise CallFailed("Cut.", code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True)

    pieces = await pieces_of(Agent("a", model=CutOnce(["A whole one."])))
    assert pieces[:2] == [Text(1, "Half a "), Discard(1)]
    assert shown(pieces) == "A whole one."


async def test_an_answer_that_is_repaired_is_discarded():
    pieces = await pieces_of(Agent("a", model=ScriptedModel(["many", "3"]), output=int))
    assert pieces[:-1] == [Text(1, "many"), Discard(1), Text(2, "3")]


async def test_the_last_answer_that_does_not_fit_is_discarded_too():
    got = []
    with pytest.raises(InvalidOutput):
        async for piece in Agent("a", model=ScriptedModel(lambda _: "no"), output=int).stream("go"):
            got += [piece]
    assert got[-2:] == [Text(3, "no"), Discard(3)]


async def test_a_reader_that_stops_reading_does_not_slow_the_run():
    ended = asyncio.Event()

    class Watcher:
        def record(self, event):
            if isinstance(event.data, RunResult):
                ended.set()

    agent = Agent("a", model=ScriptedModel(["word " * 2000]))
    stream = agent.stream("go", guardrail=Pairs(), tracer=Watcher())
    first = await anext(stream)
    await ended.wait()
    rest = [piece async for piece in stream]
    assert isinstance(rest[-1], Result) and shown([first, *rest]) == "word " * 2000


async def test_closing_the_stream_cancels_the_run():
    probe = Probe(Reply("tool_calls", "Wait.", (ToolCall("1", "for_ever", "{}"),)))
    agent = Agent("a", model=probe, tools=[tool(for_ever, effect="read")])
    async with aclosing(agent.stream("go", tracer=probe)) as stream:
        await anext(stream)
    assert probe.events[-1].data.status == "cancelled"
