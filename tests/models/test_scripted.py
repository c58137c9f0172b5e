import json

import pytest
from pydantic import BaseModel

from tailrace.config import ModelConfig, Price
from tailrace.errors import ConfigError
from tailrace.models import build_model
from tailrace.models.scripted import ScriptedModel, call
from tailrace.ports import Capabilities
from tailrace_schemas.conversation import Reply, UserMessage
from tailrace_schemas.errors import ErrorCode
from tests.models.asking import HELLO, ask, converse, failure_of, request


class Verdict(BaseModel):
    valid: bool


@pytest.mark.parametrize(
    ("turn", "reply"),
    [
        ("Hi", Reply("end", "Hi")),
        ({"valid": True}, Reply("end", '{"valid":true}')),
        (Verdict(valid=True), Reply("end", '{"valid":true}')),
        (Reply("refused"), Reply("refused")),
    ],
)
async def test_answers(turn, reply):
    assert (await ask(ScriptedModel([turn]))).reply == reply


async def test_calls_have_unique_ids_and_any_argument_names():
    script = [call("lookup", tool="saw"), [call("a"), call("a")], "Done."]
    calls = [c for each in await converse(ScriptedModel(script)) for c in each.reply.calls]
    assert len({each.id for each in calls}) == 3
    assert json.loads(calls[0].arguments) == {"tool": "saw"}


async def test_the_turn_comes_from_the_request_alone():
    model = ScriptedModel(["first", "second"])
    assert (await ask(model, HELLO, Reply("end", "first"), HELLO)).reply.text == "second"
    assert (await ask(model)).reply.text == "first"


async def test_functions():
    async def echo(asked):
        return asked.messages[-1].text

    assert (await ask(ScriptedModel(echo))).reply.text == "Hello"
    assert (await ask(ScriptedModel(lambda asked: asked.tenant))).reply.text == "acme"


async def test_an_exception_is_raised():
    with pytest.raises(TimeoutError):
        await ask(ScriptedModel([TimeoutError()]))


async def test_a_script_that_runs_out_says_so():
    failure = await failure_of(ScriptedModel([]))
    assert failure.code == ErrorCode.MODEL_REJECTED
    assert "turn 1 of a script that has 0" in failure.message


@pytest.mark.parametrize("text", ["", "word " * 100_000], ids=["empty", "long"])
async def test_the_bound_is_true(text):
    prepared = ScriptedModel([text]).prepare(request())
    assert 0 < (await prepared.send()).cost <= prepared.bound


async def test_a_price():
    completion = await ask(ScriptedModel(["Hi"], price=Price(input="0", output="1")))
    assert completion.cost == completion.usage.output_tokens * 1000


async def test_a_script_by_name(tmp_path, monkeypatch):
    (tmp_path / "a_script.py").write_text("turns = ['Loaded.']")
    monkeypatch.syspath_prepend(tmp_path)
    model = build_model("demo", ModelConfig(api="scripted", model="a_script:turns"))
    assert (await ask(model)).reply.text == "Loaded."


@pytest.mark.parametrize("name", ["no_such_module:turns", "json:nothing", "json", "not a name"])
def test_a_wrong_name(name):
    with pytest.raises(ConfigError, match=r"models\.demo\.model.*module:name"):
        build_model("demo", ModelConfig(api="scripted", model=name))


async def test_text_is_streamed_in_pieces():
    prepared, pieces = ScriptedModel([" One two\n"]).prepare(request()), []
    assert await prepared.send(pieces.append) == await prepared.send()
    assert pieces == [" ", "One ", "two\n"]


async def test_a_window_is_enforced():
    model = ScriptedModel(["Hi"], capabilities=Capabilities(context_window=50))
    assert (await ask(model)).usage.input_tokens == model.prepare(request()).input_tokens
    assert (await failure_of(model, UserMessage("word " * 50))).code == ErrorCode.CONTEXT_OVERFLOW


def test_a_lower_cap_and_the_body():
    model = ScriptedModel(["Hi"])
    prepared = model.prepare(request(max_output_tokens=24))
    assert model.prepare(request()).bound - prepared.bound == 1000 * 15_000
    assert json.loads(prepared.body)["messages"][0]["text"] == "Hello"
