"""`agent.stream`: text as it is written, held back until the guardrail has settled it."""

import asyncio
from contextlib import aclosing

import pytest

from tailrace import Agent, Discard, GuardBlocked, InvalidOutput, Result, Text, tool
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import CallFailed
from tailrace.streaming import TextReader
from tailrace_schemas.checks import Verdict
from tailrace_schemas.conversation import Reply, ToolCall
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import RunResult
from tests.kit.probe import Probe, for_ever, settings_with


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


ADA = "ada@shop.org"
MASKING = {"name": "mask", "guard": "personal_data", "action": "redact", "reversible": True}


class ByTheLetter(ScriptedModel):
    """Cuts every placeholder, and lets the guards settle each piece before the next comes."""

    def prepare(self, request):
        self.call = super().prepare(request)
        self.bound, self.body = self.call.bound, self.call.body
        return self

    async def send(self, on_text):
        completion = await self.call.send(None)
        for letter in completion.reply.text:
            on_text(letter)
            await asyncio.sleep(0.01)
        return completion


def masked_stream(answer, action=None, output=None, **options):
    rule = {"name": "r", "guard": "content", "action": action, "stages": ["output"]}
    rules = [rule | {"patterns": [r"shop\.org now"]}] if action else []
    agent = Agent("a", model=ByTheLetter([answer]), output=output)
    return agent.stream(f"Write to {ADA}.", settings=settings_with(MASKING, *rules), **options)


@pytest.mark.parametrize("action", [None, "redact"])
async def test_streamed_text_has_the_values_that_the_output_has(virtual_time, action):
    answer = "If a < b, I write to <EMAIL_1> now, not to <EMAIL_2>. " + "That is all. " * 9
    *text, result = [piece async for piece in masked_stream(answer, action)]
    assert "".join(piece.text for piece in text) == result.output
    assert (ADA in result.output) == (action is None) and "<EMAIL_1>" not in result.output
    assert len(text[-1].text) < 20, "the text was held to its end"


async def test_streamed_json_has_the_real_values(virtual_time):
    *text, result = [each async for each in masked_stream('["<EMAIL_1>"]', output=list[str])]
    assert ("".join(piece.text for piece in text), result.output) == (f'["{ADA}"]', [ADA])


async def test_a_real_value_that_the_guards_block_is_never_streamed(virtual_time):
    got = []
    with pytest.raises(GuardBlocked):
        async for piece in masked_stream("I write to <EMAIL_1> now. " * 3, "block"):
            got += [piece]
    assert "shop" not in "".join(getattr(piece, "text", "") for piece in got)
    assert got[-1] == Discard(1)


async def test_a_reader_that_lost_every_piece_gets_the_real_values_too(virtual_time):
    reader, pieces = TextReader(), []

    class Late:
        def record(self, event):
            pieces.extend(reader.read(event))

    *_, result = [piece async for piece in masked_stream("To <EMAIL_1>.", tracer=Late())]
    assert shown(pieces) == result.output == f"To {ADA}."
