"""What is peculiar to one API."""

import json

import pytest

from tailrace.models.pricing import Metered
from tailrace_schemas.conversation import Reply, ToolCall, ToolResult, Usage, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.phrases import Phrases
from tests.models.asking import HELLO, LOOKUP, ask, converse, dialect_of, failure_of, request
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_gemini import FakeGemini
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Answer, Call, Verbatim, call
from tests.support.fake_responses import FakeResponses

SCHEMA = {"type": "object", "properties": {"valid": {"type": "boolean"}}}


def chat_body(message, finish_reason="stop", **rest):
    return {"choices": [{"message": message, "finish_reason": finish_reason}], **rest}


def read(dialect, body):
    return dialect.read(json.dumps(body).encode(), 10, set())


async def test_the_cap_binds_where_only_max_tokens_is_known(connect):
    model = await connect(FakeOpenAI(["word " * 100], caps="max_tokens"), max_output_tokens=10)
    assert (await ask(model)).usage.output_tokens == 10


async def test_a_reasoning_model_behind_a_gateway_costs_one_free_attempt(connect):
    fake = FakeOpenAI(["word " * 100], caps="max_completion_tokens")
    model = await connect(fake, max_output_tokens=10)
    earlier = model.prepare(request())
    failure = await failure_of(model)
    assert (failure.code, failure.maybe_billed) == (ErrorCode.MODEL_UNAVAILABLE, False)
    assert (await ask(model)).usage.output_tokens == 10
    assert (await earlier.send()).usage.output_tokens == 10
    assert len(fake.rejections) == 1


async def test_a_refused_schema_is_left_out_from_then_on(api, either_way):
    model = await either_way(fake := api([{"valid": True}], structured_output=False))
    failure = await failure_of(model, output_schema=SCHEMA)
    assert (failure.code, failure.maybe_billed) == (ErrorCode.MODEL_UNAVAILABLE, False)
    assert (await ask(model, output_schema=SCHEMA)).reply.stop == "end"
    fake.structured_output = True
    await ask(model, output_schema=SCHEMA | {"description": "Another agent's."})
    assert fake.requests[-1].conversation.output_schema is not None


def test_openai_itself_gets_the_newer_cap_the_standard_tier_and_a_schema_beside_tools():
    asked = request(tools=[LOOKUP], output_schema=SCHEMA)
    at_openai = dialect_of("openai-chat", "api.openai.com").settings(asked, 10, set())
    assert (at_openai["max_completion_tokens"], at_openai["service_tier"]) == (10, "default")
    assert "max_tokens" not in at_openai
    assert "response_format" in at_openai
    assert "response_format" not in dialect_of("openai-chat").settings(asked, 10, set())


@pytest.mark.parametrize("name", ["gpt-5.6-sol", "gemini-3-pro"])
async def test_models_with_rules_of_their_own_can_use_tools(connect, name):
    model = await connect(fake := FakeOpenAI([call("lookup"), "Done."]), model=name)
    assert (await converse(model))[-1].reply.text == "Done."
    assert "skip_thought" not in json.dumps(fake.requests[-1].body)


async def test_gemini_accepts_a_call_whose_signature_was_lost(connect):
    model = await connect(FakeOpenAI(lambda _: "Done."), model="gemini-3-pro")
    asked = Reply("tool_calls", calls=(ToolCall("a", "lookup", "{}"),))
    assert (await ask(model, HELLO, asked, ToolResult("a", "lookup", "ok"))).reply.text == "Done."


@pytest.mark.parametrize(
    ("cap", "reason", "stop"),
    [(5, "tool_calls", "truncated"), (500, "stop", "tool_calls"), (500, "length", "truncated")],
)
async def test_when_a_chat_call_may_run(connect, cap, reason, stop):
    fake = FakeOpenAI([Answer(calls=[call("lookup")], stop=reason)])
    assert (await ask(await connect(fake, max_output_tokens=cap))).reply.stop == stop


async def test_broken_arguments_are_passed_on_and_do_not_spoil_the_history(connect):
    completions = await converse(await connect(FakeOpenAI([Call("a.b", '{"key": '), "Sorry."])))
    [asked] = completions[0].reply.calls
    assert (asked.name, asked.arguments) == ("a.b", '{"key": ')
    assert completions[1].reply.text == "Sorry."


@pytest.mark.parametrize(
    "body",
    [
        chat_body({"content": "Half"}, None),
        chat_body({"content": "Half"}, "error"),
        chat_body({"content": "Half"}, error={"message": "Upstream died.", "code": 502}),
    ],
)
async def test_a_chat_reply_that_failed_part_way(connect, body):
    failure = await failure_of(await connect(FakeOpenAI([Verbatim(body)])))
    assert (failure.code, failure.maybe_billed) == (ErrorCode.MODEL_UNAVAILABLE, True)


def test_the_liberties_of_compatible_servers():
    message = {
        "content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hi"}],
        "tool_calls": [
            {"function": {"name": "a", "arguments": {"x": 1}}},
            {"function": {"name": "b", "arguments": ""}},
        ],
    }
    reply, _ = read(dialect_of("openai-chat"), chat_body(message))
    assert (reply.text, [each.arguments for each in reply.calls]) == ("Hi", ['{"x":1}', "{}"])


@pytest.mark.parametrize("tokens", [0, -1, None, "9", 1 << 62])
def test_senseless_usage_is_no_usage(tokens):
    chat = chat_body({"content": "Hi"}, usage={"prompt_tokens": tokens, "completion_tokens": 0})
    usage = {"input_tokens": tokens, "output_tokens": 0}
    messages = {"content": [], "stop_reason": "end_turn", "usage": usage}
    assert read(dialect_of("openai-chat"), chat) == (Reply("end", "Hi"), None)
    assert read(dialect_of("anthropic"), messages) == (Reply("end"), None)


def test_what_bears_on_the_price_is_metered():
    usage = {
        "input_tokens": 1,
        "output_tokens": 2,
        "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_1h_input_tokens": 20},
        "speed": "fast",
    }
    _, metered = read(
        dialect_of("anthropic"), {"content": [], "stop_reason": "refusal", "usage": usage}
    )
    assert metered == Metered(Usage(31, 2, 0, 30), 20, {"speed": "fast"})
    usage = {"prompt_tokens": 1, "completion_tokens": 2}
    _, metered = read(dialect_of("openai-chat"), chat_body({}, usage=usage, service_tier="flex"))
    assert metered == Metered(Usage(1, 2), 0, {"service_tier": "flex"})


@pytest.mark.parametrize(
    "reason",
    ["end_turn", "pause_turn", "model_context_window_exceeded", "schema_enforcement_failed"],
)
async def test_anthropic_runs_calls_only_after_tool_use(connect, reason):
    model = await connect(FakeAnthropic([Answer(calls=[call("lookup")], stop=reason)]))
    assert (await ask(model)).reply == Reply("truncated")


async def test_a_paused_turn_is_sent_back_as_it_is(connect):
    fake = FakeAnthropic([Answer("Working.", thinking="", stop="pause_turn"), "Done."])
    completions = await converse(await connect(fake))
    assert [each.reply.stop for each in completions] == ["paused", "end"]


async def test_blank_text_beside_reasoning_is_not_sent_back(connect):
    fake = FakeAnthropic([Answer("\n\n", [call("lookup")], thinking="Hm."), "Done."])
    await converse(await connect(fake))
    replayed = fake.requests[1].body["messages"][1]["content"]
    assert [block["type"] for block in replayed] == ["thinking", "tool_use"]


@pytest.mark.parametrize(
    ("fake", "name", "reasoning", "sent"),
    [
        (
            FakeAnthropic,
            "claude-opus-4-7",
            "high",
            '{"type":"adaptive"},"output_config":{"effort":"high"',
        ),
        (FakeAnthropic, "claude-haiku-4-5", 2048, '{"type":"enabled","budget_tokens":2048}'),
        (FakeAnthropic, "claude-opus-4-7", "none", '"thinking":{"type":"disabled"}'),
        (FakeOpenAI, "o3", "low", '"reasoning_effort":"low"'),
        (FakeResponses, "gpt-5.6", "xhigh", '"reasoning":{"effort":"xhigh"}'),
        (FakeGemini, "gemini-3-pro", "low", '{"thinkingLevel":"LOW"}'),
        (FakeGemini, "gemini-2.5-pro", 512, '{"thinkingBudget":512}'),
    ],
)
async def test_reasoning_is_configured(connect, fake, name, reasoning, sent):
    server = fake(["{}"])
    model = await connect(server, model=name, reasoning=reasoning, max_output_tokens=4096)
    for cap in (None, 2048, 100):
        await ask(model, output_schema=SCHEMA, max_output_tokens=cap)
    assert sent in server.requests[0].raw.decode()


@pytest.mark.parametrize("fake", [FakeOpenAI, FakeResponses])
async def test_each_tenant_has_its_own_cache_key(connect, fake):
    model = await connect(server := fake(["Hi"], caching=True), model="gpt-5")
    long = UserMessage("word " * 1000)
    usages = [(await ask(model, long, tenant=name)).usage for name in ("acme", "acme", "other")]
    assert [each.cache_read_tokens > 0 for each in usages] == [False, True, False]
    assert b"acme" not in server.requests[0].raw


async def test_an_agents_runs_share_its_cached_instructions(connect):
    model = await connect(FakeAnthropic(["Hi"], caching=True))
    asked = [await ask(model, UserMessage(text), instructions="word " * 1000) for text in "ab"]
    assert asked[1].usage.cache_read_tokens > 1000


async def test_caching_can_be_turned_off(api, connect):
    model = await connect(api([]), model="gpt-5", prompt_cache=False)
    assert b"cache" not in model.prepare(request()).body


@pytest.mark.parametrize(("fake", "name"), [(FakeAnthropic, "m"), (FakeResponses, "gpt-5.6")])
async def test_a_price_that_omits_cache_writes_still_covers_them(connect, fake, name):
    server = fake(["Hi"], caching=True)
    model = await connect(server, model=name, price={"input": "3", "output": "15"})
    completion = await ask(model, UserMessage("word " * 1000))
    assert server.bill.cache_write_tokens > 1000
    assert completion.cost == server.bill.nanos


async def test_gemini_before_3_gets_tools_or_a_schema(connect):
    model = await connect(fake := FakeGemini(["{}"]), model="gemini-2.5-flash")
    await ask(model, tools=[LOOKUP], output_schema=SCHEMA)
    assert fake.requests[0].conversation.output_schema is None


def test_a_prompt_that_gemini_blocks_is_refused():
    body = {"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {"promptTokenCount": 7}}
    assert read(dialect_of("gemini"), body) == (Reply("refused"), Metered(Usage(7)))


def message_item(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def test_commentary_is_replayed_but_is_no_part_of_the_answer():
    output = [
        message_item("Checking.", phase="commentary"),
        message_item("{}", phase="final_answer"),
    ]
    dialect = dialect_of("openai-responses")
    reply, _ = read(dialect, {"status": "completed", "output": output})
    assert reply.text == "{}"
    assert json.loads(b"[%b]" % dialect.model_turn(reply, Phrases())) == output


def test_reasoning_with_no_content_is_not_replayed_and_nor_are_the_ids_that_need_it():
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}, message_item("Hi", id="msg_1")]
    dialect = dialect_of("openai-responses")
    reply, _ = read(dialect, {"status": "completed", "output": output})
    assert json.loads(dialect.model_turn(reply, Phrases())) == message_item("Hi")


def test_deepseek_gets_reasoning_content_on_another_models_calls():
    reply = Reply("tool_calls", calls=(ToolCall("a", "lookup", "{}"),))
    turn = dialect_of("openai-chat", "api.deepseek.com").model_turn(reply, Phrases())
    assert json.loads(turn)["reasoning_content"] == ""
