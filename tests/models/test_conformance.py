"""What every adapter does, streamed and not, against the strict fake of its API."""

import asyncio
import json

import msgspec
import pytest
from pydantic import BaseModel

from tailrace.ports import CallFailed
from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, Usage, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.phrases import Phrases
from tests.models.asking import APIS, HELLO, LOOKUP, ask, converse, failure_of, request
from tests.support.fake_provider import Answer, Call, Cut, Drop, HttpError, Paced, call


class Verdict(BaseModel):
    valid: bool


async def test_text_usage_and_cost(provider, either_way):
    model = await either_way(fake := provider(["Grüße 👋"]))
    prepared = model.prepare(request())
    completion = await prepared.send()
    assert completion.reply == Reply("end", "Grüße 👋")
    assert completion.usage == Usage(fake.bill.input_tokens, fake.bill.output_tokens)
    assert completion.cost == fake.bill.nanos < prepared.bound
    seen = fake.requests[0].conversation
    assert (seen.instructions, seen.prompt, seen.cap) == ("Be brief.", "Hello", 1024)


async def test_a_tool_loop_with_parallel_calls(provider, either_way):
    first = Answer("Looking.", [call("lookup", key="a"), call("lookup", key="b")])
    model = await either_way(fake := provider([first, call("lookup", key="c"), "Done."]))
    completions = await converse(model)
    assert [each.reply.stop for each in completions] == ["tool_calls", "tool_calls", "end"]
    assert completions[0].reply.text == "Looking."
    results = fake.requests[-1].conversation.results
    assert [json.loads(text.removeprefix("for "))["key"] for text in results] == ["a", "b", "c"]
    assert sum(each.cost for each in completions) == fake.bill.nanos


async def test_missing_usage_costs_the_bound(provider, either_way):
    model = await either_way(provider([Answer("Hi", report_usage=False)]))
    prepared = model.prepare(request())
    completion = await prepared.send()
    assert (completion.usage, completion.cost) == (None, prepared.bound)


async def test_the_cap_binds(provider, either_way):
    completion = await ask(await either_way(provider(["word " * 100]), max_output_tokens=20))
    assert (completion.reply.stop, completion.usage.output_tokens) == ("truncated", 20)


@pytest.mark.parametrize(
    ("answer", "stop"),
    [
        (Answer(calls=[call("lookup", key="k" * 9000)]), "truncated"),
        (Answer(calls=[call("lookup")], stop="a_new_reason"), "truncated"),
        (Answer(calls=[call("lookup")], refused=True), "refused"),
        (Answer("Half an", stop="a_new_reason"), "truncated"),
        (Answer("No.", refused=True), "refused"),
    ],
)
async def test_a_reply_that_did_not_finish_has_no_calls(provider, either_way, answer, stop):
    reply = (await ask(await either_way(provider([answer])), tools=[LOOKUP])).reply
    assert (reply.stop, reply.calls) == (stop, ())


@pytest.mark.parametrize("given", ["", "same", "call00002"])
async def test_call_ids_are_made_unique(provider, either_way, given):
    twins = [Call("lookup", {}, given), Call("lookup", {}, given)]
    turns = [Answer(calls=twins, thinking="Hm."), twins, "Done."]
    completions = await converse(await either_way(provider(turns)))
    ids = {each.id for completion in completions for each in completion.reply.calls}
    assert len(ids - {""}) == 4


async def test_reasoning_survives_the_journal_and_a_new_process(provider, either_way):
    fake = provider([Answer("Looking.", [call("lookup")], thinking="Let me see."), "Done."])
    model = await either_way(fake)
    reply = (await ask(model, tools=[LOOKUP])).reply
    stored = msgspec.json.decode(msgspec.json.encode(reply), type=Reply)
    await ask(model, HELLO, stored, ToolResult(reply.calls[0].id, "lookup", "ok"), tools=[LOOKUP])
    assert "Let me see." in json.dumps(fake.requests[1].body)
    assert reply.text == "Looking."


async def test_a_redacted_reply_goes_back_without_its_reasoning(provider, either_way):
    fake = provider([Answer("secret", [call("lookup")], thinking="secret"), "Done."])
    model = await either_way(fake)
    reply = (await ask(model, tools=[LOOKUP])).reply
    redacted = msgspec.structs.replace(reply, text="[redacted]", native=None)
    await ask(model, HELLO, redacted, ToolResult(reply.calls[0].id, "lookup", "ok"), tools=[LOOKUP])
    assert "secret" not in json.dumps(fake.requests[1].body)


async def test_a_cancelled_call_is_given_a_result(provider, either_way):
    model = await either_way(fake := provider(lambda _: "Fine."))
    asked = Reply(
        "tool_calls", calls=(ToolCall("a", "lookup", "{}"), ToolCall("b", "lookup", "{}"))
    )
    await ask(model, HELLO, asked, UserMessage("Stop."), ToolResult("b", "lookup", "found"))
    said = [(each.role, each.text) for each in fake.requests[0].conversation.messages[2:]]
    assert said == [("tool", Phrases().no_result), ("tool", "found"), ("user", "Stop.")]


async def test_an_output_schema_is_enforced_natively(provider, either_way):
    model = await either_way(fake := provider([{"valid": True}]))
    await ask(model, output_schema=Verdict.model_json_schema())
    assert fake.requests[0].conversation.output_schema["required"] == ["valid"]


async def test_calls_do_not_queue_for_connections(api, either_way):
    everyone = asyncio.Barrier(110)

    async def script(_):
        await everyone.wait()
        return "Together."

    model = await either_way(api(script))
    completions = await asyncio.gather(*(ask(model) for _ in range(everyone.parties)))
    assert {each.reply.text for each in completions} == {"Together."}


async def test_a_request_can_lower_the_cap_but_not_raise_it(provider, either_way):
    model = await either_way(fake := provider(lambda _: "word " * 100))
    memo = {}
    calls = [model.prepare(request(max_output_tokens=n, memo=memo)) for n in (None, 9999, 20)]
    assert calls[0].bound == calls[1].bound > calls[2].bound + 1000 * 15_000
    stops = [(await each.send()).reply.stop for each in calls]
    assert stops == ["end", "end", "truncated"]
    assert [each.conversation.cap for each in fake.requests] == [1024, 1024, 20]


async def test_the_body_is_what_is_sent_and_streaming_changes_nothing_else(provider, connect):
    answer = Answer("Grüße 👋, looking.", [Call("lookup", {"key": "é", "n": [1.5]}, "c1")])
    model = await connect(fake := provider([answer]))
    prepared = model.prepare(request(tools=[LOOKUP]))
    assert await prepared.send() == await prepared.send(lambda _: None)
    whole, streamed = fake.requests
    assert (whole.raw, whole.streamed, streamed.streamed) == (prepared.body, False, True)
    assert {k: v for k, v in streamed.body.items() if not k.startswith("stream")} == whole.body


async def test_each_piece_of_text_is_passed_on_before_the_next_is_sent(provider, connect):
    seen, heard = [], asyncio.Queue()

    async def until_heard():
        seen.append(await heard.get())

    turn = Paced(Answer("One, two, three.", thinking="Private."), until_heard)
    model = await connect(provider([turn]))
    await model.prepare(request()).send(heard.put_nowait)
    assert seen == ["One, ", "two, ", "three", "."]


@pytest.mark.parametrize(
    "ending", [Cut, lambda turn: Drop(turn, mid_body=True)], ids=["eof", "rst"]
)
async def test_a_reply_cut_before_its_end_is_a_failure(provider, either_way, ending):
    model = await either_way(provider([ending(Answer("Refunding.", [call("lookup", key="a")]))]))
    failure = await failure_of(model, tools=[LOOKUP])
    assert (failure.code, failure.maybe_billed) == (ErrorCode.MODEL_UNAVAILABLE, True)
    assert not failure.outage


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, ErrorCode.MODEL_REJECTED),
        (429, ErrorCode.MODEL_UNAVAILABLE),
        (529, ErrorCode.MODEL_UNAVAILABLE),
    ],
)
async def test_an_error_inside_a_stream_is_classified(provider, connect, status, code):
    model = await connect(provider([Cut("Half", HttpError(status, "Out of ideas."))]))
    with pytest.raises(CallFailed, match="Out of ideas") as raised:
        await model.prepare(request()).send(lambda _: None)
    assert (raised.value.code, raised.value.maybe_billed) == (code, True)


async def test_a_rate_limit_is_an_outage(provider, either_way):
    failure = await failure_of(await either_way(provider([HttpError(429, "Slow down.")])))
    assert (failure.code, failure.outage) == (ErrorCode.MODEL_UNAVAILABLE, True)
    assert "Slow down." in failure.message


async def test_a_prompt_past_the_window(provider, either_way):
    model = await either_way(fake := provider(["Fits."], context_window=1000))
    assert model.capabilities.context_window == 1000
    failure = await failure_of(model, UserMessage("word " * 1000))
    assert (failure.code, failure.maybe_billed) == (ErrorCode.CONTEXT_OVERFLOW, False)
    prepared = model.prepare(request(UserMessage("word " * 500), tools=[LOOKUP]))
    await prepared.send()
    assert fake.bill.input_tokens < prepared.input_tokens < len(prepared.body) * 0.6


@pytest.mark.parametrize("name", ["fake", "gpt-5.6"])
async def test_a_run_reads_its_own_prefix_from_the_cache(provider, either_way, name):
    fake = provider([call("lookup", key="k" * 2000), call("lookup"), "Done."], caching=True)
    model = await either_way(fake, model=name)
    completions = await converse(model, instructions="Be thorough. " * 400)
    first, second, third = (each.usage for each in completions)
    assert (second.cache_read_tokens, third.cache_read_tokens) == (
        first.input_tokens,
        second.input_tokens,
    )
    assert sum(each.cost for each in completions) == fake.bill.nanos


@pytest.mark.parametrize("earlier", APIS, ids=lambda fake: f"after-{fake.api}")
async def test_another_models_history_is_accepted(provider, connect, earlier):
    odd = [Call("lookup", {"key": "a"}, "functions.lookup:0"), Call("lookup", {}, "x" * 70)]
    first = await connect(earlier([Answer("Looking.", odd, thinking="Theirs.")]), model="other")
    reply = (await ask(first, tools=[LOOKUP])).reply
    asked = [reply, *(ToolResult(each.id, each.name, "found") for each in reply.calls)]
    history = [HELLO, *asked, HELLO, HELLO, Reply("end"), HELLO, *asked, Reply("paused", "So")]
    model = await connect(fake := provider(lambda _: "Fine."))
    assert (await ask(model, *history, tools=[LOOKUP])).reply.text == "Fine."
    assert fake.requests[0].conversation.results == ["found"] * 4
    assert b"Theirs." not in fake.requests[0].raw


@pytest.mark.parametrize("thinking", ["Hm.", None])
async def test_a_reply_with_no_text_can_be_followed(provider, either_way, thinking):
    model = await either_way(provider([Answer(thinking=thinking), "Done."]))
    assert (await ask(model, HELLO, (await ask(model)).reply, HELLO)).reply.text == "Done."


async def test_reasoning_does_not_spoil_a_history_whose_start_has_changed(provider, connect):
    turn = Answer("Looking.", [call("lookup")], thinking="Hm.")
    model = await connect(fake := provider(lambda _: turn))
    history = [HELLO]
    for changes in ({}, {}, {"instructions": "New."}, {"tools": [LOOKUP]}, {"tools": [LOOKUP]}):
        reply = (await ask(model, *history, **changes)).reply
        history += [reply, ToolResult(reply.calls[0].id, "lookup", "ok")]
    assert b"Hm." in fake.requests[-1].raw
    compacted = await ask(model, UserMessage("In short..."), *history[-2:], tools=[LOOKUP])
    assert compacted.reply.stop == "tool_calls"
