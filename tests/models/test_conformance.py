"""What every adapter does, against the strict fake of its API."""

import asyncio
import json

import msgspec
import pytest
from pydantic import BaseModel

from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, Usage, UserMessage
from tests.models.asking import HELLO, LOOKUP, ask, converse, request
from tests.support.fake_provider import Answer, Call, call


class Verdict(BaseModel):
    valid: bool


async def test_text_usage_and_cost(provider, connect):
    model = await connect(fake := provider(["Grüße 👋"]))
    prepared = model.prepare(request())
    completion = await prepared.send()
    assert completion.reply == Reply("end", "Grüße 👋")
    assert completion.usage == Usage(fake.bill.input_tokens, fake.bill.output_tokens)
    assert completion.cost == fake.bill.nanos < prepared.bound
    seen = fake.requests[0].conversation
    assert (seen.instructions, seen.prompt, seen.cap) == ("Be brief.", "Hello", 1024)


async def test_a_tool_loop_with_parallel_calls(provider, connect):
    first = Answer("Looking.", [call("lookup", key="a"), call("lookup", key="b")])
    model = await connect(fake := provider([first, call("lookup", key="c"), "Done."]))
    completions = await converse(model)
    assert [each.reply.stop for each in completions] == ["tool_calls", "tool_calls", "end"]
    assert completions[0].reply.text == "Looking."
    results = fake.requests[-1].conversation.results
    assert [json.loads(text.removeprefix("for "))["key"] for text in results] == ["a", "b", "c"]
    assert sum(each.cost for each in completions) == fake.bill.nanos


async def test_cached_tokens_are_part_of_the_input(provider, connect):
    fake = provider([Answer("Hi", cache_read_tokens=7, cache_write_tokens=5)])
    price = {"input": "3", "output": "15", "cache_read": "0.3", "cache_write": "3.75"}
    completion = await ask(await connect(fake, price=price))
    assert completion.usage == Usage(fake.bill.input_tokens, fake.bill.output_tokens, 7, 5)
    assert completion.cost == fake.bill.nanos - 7 * 2700 + 5 * 750


async def test_missing_usage_costs_the_bound(provider, connect):
    model = await connect(provider([Answer("Hi", report_usage=False)]))
    prepared = model.prepare(request())
    completion = await prepared.send()
    assert (completion.usage, completion.cost) == (None, prepared.bound)


async def test_the_cap_binds(provider, connect):
    completion = await ask(await connect(provider(["word " * 100]), max_output_tokens=10))
    assert (completion.reply.stop, completion.usage.output_tokens) == ("truncated", 10)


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
async def test_a_reply_that_did_not_finish_has_no_calls(provider, connect, answer, stop):
    reply = (await ask(await connect(provider([answer])), tools=[LOOKUP])).reply
    assert (reply.stop, reply.calls) == (stop, ())


@pytest.mark.parametrize("given", ["", "same", "call00002"])
async def test_call_ids_are_made_unique(provider, connect, given):
    twins = [Call("lookup", {}, given), Call("lookup", {}, given)]
    turns = [Answer(calls=twins, thinking="Hm."), twins, "Done."]
    completions = await converse(await connect(provider(turns)))
    ids = {each.id for completion in completions for each in completion.reply.calls}
    assert len(ids - {""}) == 4


async def test_reasoning_survives_the_journal_and_a_new_process(provider, connect):
    fake = provider([Answer("Looking.", [call("lookup")], thinking="Let me see."), "Done."])
    model = await connect(fake)
    reply = (await ask(model, tools=[LOOKUP])).reply
    stored = msgspec.json.decode(msgspec.json.encode(reply), type=Reply)
    await ask(model, HELLO, stored, ToolResult(reply.calls[0].id, "lookup", "ok"), tools=[LOOKUP])
    assert "Let me see." in json.dumps(fake.requests[1].body)
    assert reply.text == "Looking."


async def test_a_redacted_reply_goes_back_without_its_reasoning(provider, connect):
    fake = provider([Answer("secret", [call("lookup")], thinking="secret"), "Done."])
    model = await connect(fake)
    reply = (await ask(model, tools=[LOOKUP])).reply
    redacted = msgspec.structs.replace(reply, text="[redacted]", native=None)
    await ask(model, HELLO, redacted, ToolResult(reply.calls[0].id, "lookup", "ok"), tools=[LOOKUP])
    assert "secret" not in json.dumps(fake.requests[1].body)


async def test_a_cancelled_call_is_given_a_result(provider, connect):
    model = await connect(fake := provider(lambda _: "Fine."))
    asked = Reply(
        "tool_calls", calls=(ToolCall("a", "lookup", "{}"), ToolCall("b", "lookup", "{}"))
    )
    await ask(model, HELLO, asked, UserMessage("Stop."), ToolResult("b", "lookup", "found"))
    said = [(each.role, each.call_id) for each in fake.requests[0].conversation.messages[2:]]
    assert said == [("tool", "b"), ("tool", "a"), ("user", None)]


async def test_an_output_schema_is_enforced_natively(provider, connect):
    model = await connect(fake := provider([{"valid": True}]))
    await ask(model, output_schema=Verdict.model_json_schema())
    assert fake.requests[0].conversation.output_schema["required"] == ["valid"]


async def test_calls_do_not_queue_for_connections(provider, connect):
    everyone = asyncio.Barrier(150)

    async def script(_):
        await everyone.wait()
        return "Together."

    model = await connect(provider(script))
    completions = await asyncio.gather(*(ask(model) for _ in range(everyone.parties)))
    assert {each.reply.text for each in completions} == {"Together."}
